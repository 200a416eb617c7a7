"""From what a user calls a place to its store."""

import os
import re

from shardfmt.errors import UsageError
from shardfmt.storage.base import Store
from shardfmt.storage.local import LocalStore

Location = str | os.PathLike[str] | Store


def open_store(location: Location) -> Store:
    if isinstance(location, Store):
        return location
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"{location!r} is not a path or a URI")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text):
        raise UsageError(f"{text}: unknown kind of URI")
    return LocalStore(os.path.abspath(os.path.expanduser(text)))
