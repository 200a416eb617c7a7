"""Everything that shardfmt raises or warns with, and helpers that build the messages."""

import sys
import warnings
from collections.abc import Iterable

_OWN_PACKAGES = ("shardfmt", "contextlib")  # the latter runs our decorators and context managers


class CheckpointError(Exception):
    """The base of every error. The message names the tensor, file or rank, and what to do next.

    Raised by itself, it wraps an exception from other code, which is its `__cause__`.

    Example:
        >>> try:
        ...     sf.open("nowhere")
        ... except sf.CheckpointError as error:
        ...     print(type(error).__name__)
        NotFoundError
    """

    def __str__(self) -> str:
        return printable(super().__str__())  # messages quote names that came from a checkpoint


class UsageError(CheckpointError, ValueError):
    """An argument, a layout or a part of the state cannot be used as given."""


class UnsupportedError(UsageError):
    """The checkpoint is sound, but holds something that shardfmt cannot read. The message names it."""


class NotFoundError(CheckpointError):
    """There is no checkpoint at the given place."""


class ExistsError(CheckpointError):
    """The destination is taken, and overwriting was not asked for."""


class DamagedError(CheckpointError):
    """A file of the checkpoint is missing, cut short, altered or breaks a rule of its format."""


class TooNewError(CheckpointError):
    """The checkpoint needs a later release of shardfmt."""


class MismatchError(CheckpointError):
    """The state does not fit the checkpoint, or the ranks' states do not fit each other."""


class StorageError(CheckpointError):
    """The disk or object store failed. This says nothing about the checkpoint."""


class RankError(CheckpointError):
    """Another rank failed, or showed no sign of life within the timeout."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but did something that the caller should know of."""


def warn(message: str) -> None:
    """Issue a `CheckpointWarning`, which points at the line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), CheckpointWarning, stacklevel=level)


def printable(text: str) -> str:
    """Spell out the control characters in `text`, so that it cannot drive a terminal."""
    characters = []
    for character in text:
        if character.isprintable() or character == "\n":
            characters.append(character)
        else:
            characters.append(character.encode("unicode_escape").decode())
    return "".join(characters)


def list_some(items: Iterable[object], most: int = 8) -> str:
    """List the first `most` items for a message, and count the rest."""
    listed = list(items)
    text = ", ".join(map(str, listed[:most]))
    if len(listed) > most:
        text += f" and {len(listed) - most} more"
    return text


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks for a message, as in "rank 3" or "ranks 0, 2"."""
    listed = sorted(set(ranks))
    noun = "ranks" if len(listed) > 1 else "rank"
    return f"{noun} {list_some(listed)}"


def itemize(headline: str, problems: Iterable[str]) -> str:
    """Build a message with one line for each problem."""
    return "\n  - ".join([f"{headline}:", *problems])
