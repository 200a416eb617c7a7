"""Has every rank open the same checkpoint: the one that rank 0 sees."""

import time
from contextlib import suppress

from shardfmt.engine.commit import VISIBILITY_SECONDS
from shardfmt.engine.source import Source
from shardfmt.engine.team import Team
from shardfmt.errors import DamagedError, MismatchError, NotFoundError, StorageError
from shardfmt.format.strict_json import Json
from shardfmt.interop.detect import open_source
from shardfmt.storage import Store


def first_look(team: Team, store: Store) -> Source | None:
    """Only rank 0's failure counts at this point, since another rank may see a new checkpoint late."""
    if team.leads:
        return open_source(store)
    with suppress(NotFoundError, DamagedError):
        return open_source(store)
    return None


def identify(source: Source, store: Store) -> Json:
    """Where the checkpoint lies within `store`, which may be a run folder, and what tells it from others."""
    url, root = source.store.url(), f"{store.url().rstrip('/')}/"
    catalogue = source.catalogue
    return [url[len(root) :] if url.startswith(root) else "", catalogue.save_id or store.url()]


def follow(team: Team, store: Store, source: Source | None, chosen: Json) -> Source:
    inner = store.child(chosen[0]) if chosen[0] else store
    deadline = time.monotonic() + min(VISIBILITY_SECONDS, team.timeout / 2)
    while source is None or identify(source, store)[1] != chosen[1]:
        late = time.monotonic() > deadline
        if late and source is not None:
            raise MismatchError(
                f"{inner.url()} is not the checkpoint that rank 0 opened. Give every rank the same one, or "
                'pass group="self" to load each by itself'
            )
        try:
            source = open_source(inner)
        except NotFoundError as error:
            if late:
                raise StorageError(
                    f"this rank cannot see the checkpoint that rank 0 opened: {error}"
                ) from None
        if source is None or identify(source, store)[1] != chosen[1]:
            time.sleep(0.1)
    return source
