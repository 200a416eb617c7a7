"""Where bytes live: one small interface, and a store for each kind of place."""

from shardfmt.storage.base import Buffer, Listing, Repeatable, Store
from shardfmt.storage.locations import Location, open_store

__all__ = ["Buffer", "Listing", "Location", "Repeatable", "Store", "open_store"]
