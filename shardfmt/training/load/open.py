"""Has every rank open the same checkpoint: the one that rank 0 sees."""

from contextlib import suppress
from typing import NamedTuple

from shardfmt.distributed.messages import Round
from shardfmt.distributed.team import Team
from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, MismatchError, NotFoundError, StorageError
from shardfmt.interop.detect import open_source
from shardfmt.storage import Store
from shardfmt.storage.visibility import wait_until_visible


class CheckpointId(NamedTuple):
    """The checkpoint that a rank has opened."""

    folder: str
    """Its step folder, if the place that was named is a run."""
    identity: str
    """What tells it from any other: the id of its save, or for a foreign one its URL."""


_OPENED = Round("opened", bool, bool)


def first_look(team: Team, store: Store) -> Source | None:
    """Open the checkpoint. Only rank 0 must succeed, since another rank may see a new one late."""
    if team.leads:
        return open_source(store)
    with suppress(NotFoundError, DamagedError):
        return open_source(store)
    return None


def identify(source: Source, store: Store) -> CheckpointId:
    """Which checkpoint `source` is, which was opened from `store`."""
    url, root = source.store.url(), f"{store.url().rstrip('/')}/"
    folder = url.removeprefix(root) if url.startswith(root) else ""
    return CheckpointId(folder, source.catalogue.save_id or store.url())


def follow(team: Team, store: Store, source: Source | None, chosen: CheckpointId) -> Source:
    """The checkpoint that rank 0 has `chosen`. If `source` is another, wait until this rank sees that one.

    Every rank calls it. Raises `NotFoundError` if the checkpoint has been pruned or replaced meanwhile.
    """
    place = store.child(chosen.folder) if chosen.folder else store
    absence: NotFoundError | None = None

    def is_chosen() -> bool:
        return source is not None and identify(source, store).identity == chosen.identity

    def open_chosen() -> bool:
        nonlocal source, absence
        if not is_chosen():
            try:
                source = open_source(place)
            except NotFoundError as error:
                absence = error
        return is_chosen()

    def all_have_it(opened: list[bool]) -> bool:
        # Only rank 0, which has seen the checkpoint, can tell a deleted one from one that shows late.
        if not all(opened) and source is not None and source.why_gone is not None:
            reason = source.why_gone()
            if reason:
                raise NotFoundError(reason)
        return all(opened)

    if not team.agree(_OPENED, open_chosen(), all_have_it):
        team.agree(_OPENED, wait_until_visible(open_chosen, team.timeout), all_have_it)
    if source is None:
        raise StorageError(f"this rank cannot see the checkpoint that rank 0 opened: {absence}")
    if not is_chosen():
        raise MismatchError(
            f"{place.url()} is not the checkpoint that rank 0 opened. Give every rank the same one, or "
            'pass group="self" to load each by itself'
        )
    return source
