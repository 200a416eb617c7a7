"""The trainers' own folders around a checkpoint. Like the trainers, we reach remote ones through fsspec."""

import fnmatch
import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import fsspec

AnyPath = str | os.PathLike[str]

MANIFEST = "manifest.json"
DATA_FOLDER = "data-" + "[0-9a-f]" * 16
"""The pattern of the folder that one save writes its data to."""


def is_uri(path: AnyPath) -> bool:
    return "://" in str(path)


def join(folder: AnyPath, name: str) -> str:
    return posixpath.join(str(folder), name)


def file_system(path: AnyPath) -> Any:
    """The fsspec file system of `path`, without the listings that it has cached.

    shardfmt writes through a client of its own, so a cached listing would hide new checkpoints.
    """
    system, _ = fsspec.core.url_to_fs(str(path))
    system.invalidate_cache()
    return system


def entries(folder: AnyPath, patterns: Iterable[str] = ("*",)) -> list[str]:
    """The names in `folder` that match any of the patterns. There are none if it is not a folder."""
    system = file_system(folder)
    if not system.isdir(str(folder)):
        return []
    paths = system.ls(str(folder), detail=False)
    names = [posixpath.basename(path.rstrip("/")) for path in paths]
    return sorted({name for pattern in patterns for name in fnmatch.filter(names, pattern)})


def is_committed(folder: AnyPath) -> bool:
    """Whether `folder` holds a finished shardfmt checkpoint."""
    return bool(entries(folder, [MANIFEST]))


def remove(path: AnyPath) -> None:
    """Delete a file, a link or a folder, if it is there."""
    if os.path.islink(path):
        os.unlink(path)
        return
    system = file_system(path)
    with suppress(FileNotFoundError):
        # The manifest goes first, so that a half-deleted checkpoint is no checkpoint, and not a damaged one.
        if is_committed(path):
            system.rm_file(join(path, MANIFEST))
        system.rm(str(path), recursive=True)


def write_file(path: AnyPath, content: bytes) -> None:
    """Write a small file, so that it appears whole or not at all."""
    if is_uri(path):
        file_system(path).pipe_file(str(path), content)
        return
    path = os.path.expanduser(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.draft"
    with open(draft, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
