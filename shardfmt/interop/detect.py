"""Finds out what a location holds, and opens it."""

from shardfmt.engine.files import read_manifest
from shardfmt.engine.source import Source
from shardfmt.errors import NotFoundError
from shardfmt.format.manifest import MANIFEST
from shardfmt.storage import Location, open_store


def open_source(location: Location) -> Source:
    store = open_store(location)
    if store.size(MANIFEST) is not None:
        return Source(store, read_manifest(store))
    raise NotFoundError(f"{store.url()} holds no checkpoint")
