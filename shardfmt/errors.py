"""Everything that shardfmt raises or warns with."""

import warnings
from collections.abc import Iterable


class CheckpointError(Exception):
    """The base of every error. The message names the tensor, file or rank, and what to do next."""

    def __str__(self) -> str:
        return printable(super().__str__())  # messages quote names that came from a checkpoint


class UsageError(CheckpointError, ValueError):
    """An argument, a layout or a part of the state cannot be used as given."""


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
    """Another rank failed or fell silent."""


class CheckpointWarning(UserWarning):
    """Something was done that the caller should know of."""


def warn(message: str) -> None:
    warnings.warn(printable(message), CheckpointWarning, stacklevel=3)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def some(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    listed = list(items)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(map(str, listed[:most])) + rest


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(set(ranks))
    return f"rank{'s' * (len(listed) > 1)} {some(listed)}"


def itemize(headline: str, problems: Iterable[str]) -> str:
    return "\n  - ".join([f"{headline}:", *problems])
