"""From what a user calls a place to its store."""

import importlib.util
import os
import re
from typing import Any, Protocol

import shardfmt.storage.cloud.fork  # noqa: F401  (it must see every fork)
from shardfmt.errors import UsageError
from shardfmt.storage.base import Store
from shardfmt.storage.local import LocalStore
from shardfmt.storage.memory import MemoryStore

_CLOUDS = ("s3", "gs", "az")
_SCHEMES = (*_CLOUDS, "hf", "memory", "file")


class ObstoreClient(Protocol):
    """An `S3Store`, `GCSStore` or `AzureStore`, described so that obstore need not be installed."""

    def list_with_delimiter(self) -> Any: ...


Location = str | os.PathLike[str] | Store | ObstoreClient


def open_store(location: Location) -> Store:
    """The store for a path, a URI or an obstore client. This makes no request.

    Raises `UsageError` for a location that cannot be used. Its message quotes no URI, since one may hold a
    password.
    """
    if isinstance(location, Store):
        return location
    if any(kind.__module__.partition(".")[0] == "obstore" for kind in type(location).__mro__):
        from shardfmt.storage.cloud.config import adopt
        from shardfmt.storage.cloud.store import CloudStore

        return CloudStore(*adopt(location))
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"{location!r} is not a path or a URI")
    if uri := re.fullmatch(r"\s*([A-Za-z][A-Za-z0-9+.-]*)://(.*)", text, re.DOTALL):
        return _open_uri(uri[1].lower(), uri[2])
    scheme, slash, _ = text.partition(":/")
    if slash and scheme.lower() in _SCHEMES:  # or the checkpoint would land in a local folder named `s3:`
        raise UsageError(f"{scheme}:/ lacks a slash; pass a URI as a string, since pathlib.Path drops one")
    return LocalStore(os.path.abspath(os.path.expanduser(text)))


def _open_uri(scheme: str, rest: str) -> Store:
    if scheme not in _SCHEMES:
        known = ", ".join(f"{name}://" for name in _SCHEMES)
        raise UsageError(f"{scheme}:// is an unknown kind of URI; use a path, or one of {known}")
    if scheme == "file":
        return LocalStore(_file_path(rest))
    if scheme == "hf":
        from shardfmt.storage.hub import open_hub

        return open_hub(rest)
    name, _, path = rest.partition("/")
    parts = [part for part in path.split("/") if part]
    if not name or {name, *parts} & {".", ".."} or re.search(r"[\0-\x1f\x7f\ud800-\udfff]", rest):
        raise UsageError(f"write {scheme}://NAME/FOLDER, with no `.` or `..` and no control characters")
    if scheme == "memory":
        return MemoryStore("/".join([name, *parts]))
    if not re.fullmatch(r"[\w.$-]+", name, re.ASCII) or re.search(r"(?i)[?&](sig|[\w-]*signature)=", path):
        raise UsageError(
            f"write {scheme}://BUCKET/FOLDER; credentials and the endpoint go in environment variables"
        )
    if importlib.util.find_spec("obstore") is None:
        raise UsageError(f"{scheme}:// needs obstore: pip install obstore")
    from shardfmt.storage.cloud.config import connect
    from shardfmt.storage.cloud.store import CloudStore

    return CloudStore(connect(scheme, name), "/".join(parts))


def _file_path(rest: str) -> str:
    from urllib.parse import unquote

    host, slash, path = rest.partition("/")
    path = unquote(path, errors="surrogateescape")
    if host.lower() not in ("", "localhost") or not slash or "\0" in path:
        raise UsageError("a file URI names an absolute path on this machine, as in file:///data/run")
    return os.path.abspath("/" + path.lstrip("/"))
