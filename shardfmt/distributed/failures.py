"""How the errors of some ranks become one error on all."""

from collections.abc import Mapping
from typing import NamedTuple

from shardfmt import errors
from shardfmt.errors import CheckpointError, RankError, StorageError, name_ranks

_MOST_CAUSES = 8

# These say something about one rank. All other classes state a fact about the checkpoint or the state.
_LOCAL_KINDS = {kind.__name__ for kind in (CheckpointError, RankError, StorageError)}


class Failure(NamedTuple):
    """An error as it travels between ranks."""

    kind: str
    """The name of a class in `shardfmt.errors`."""
    text: str


def describe(error: BaseException) -> Failure:
    name = type(error).__name__
    if isinstance(error, CheckpointError) and hasattr(errors, name):
        return Failure(name, str(error))
    return Failure(CheckpointError.__name__, f"{name}: {error}")


def rank_failure(text: str) -> Failure:
    return Failure(RankError.__name__, text)


def summarize(action: str, failures: Mapping[int, Failure]) -> Failure:
    """One failure that names the ranks behind each of `failures`."""
    ranks_by_text: dict[str, list[int]] = {}
    for rank, failure in sorted(failures.items()):
        ranks_by_text.setdefault(failure.text, []).append(rank)
    causes = [f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items()]
    text = f"{action} failed on " + "\nand on ".join(causes[:_MOST_CAUSES])

    kinds = {failure.kind for failure in failures.values()}
    if len(kinds) == 1 and kinds.isdisjoint(_LOCAL_KINDS):
        return Failure(kinds.pop(), text)
    return rank_failure(text)


def summarize_decision(action: str, error: BaseException) -> Failure:
    """The failure for an error that rank 0 raised while deciding for all, which is seldom its own fault."""
    failure = describe(error)
    if failure.kind in _LOCAL_KINDS:
        return summarize(action, {0: failure})
    return failure


def to_error(failure: Failure, own: BaseException | None) -> BaseException:
    """What this rank raises, given the failure of the operation and its `own` error, if it had one."""
    if own is not None and not isinstance(own, Exception):
        return own  # Ctrl-C and exits stay what they are
    kind = getattr(errors, failure.kind)
    if kind is RankError and own is not None and describe(own).kind in _LOCAL_KINDS:
        # A RankError blames another rank, and this one is the cause.
        kind = StorageError if type(own) is StorageError else CheckpointError
    error: BaseException = kind(failure.text)
    error.__cause__ = own
    return error
