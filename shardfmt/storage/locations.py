"""From what a user calls a place to its store."""

import os
import re

from shardfmt.errors import UsageError
from shardfmt.storage.base import Store
from shardfmt.storage.local import LocalStore
from shardfmt.storage.memory import MemoryStore

Location = str | os.PathLike[str] | Store


def open_store(location: Location) -> Store:
    if isinstance(location, Store):
        return location
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"{location!r} is not a path or a URI")
    uri = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", text, re.DOTALL)
    if uri is None:
        return LocalStore(os.path.abspath(os.path.expanduser(text)))
    scheme, rest = uri[1].lower(), uri[2]
    if scheme == "memory":
        return MemoryStore("/".join(filter(None, rest.split("/"))))
    if scheme == "file":
        from urllib.parse import unquote

        return LocalStore(os.path.abspath(unquote(rest)))
    raise UsageError(f"{text}: unknown kind of URI")
