"""Recognises the folder of one Megatron iteration, and opens it in either format."""

from __future__ import annotations

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, NotFoundError, UnsupportedError
from shardfmt.format.catalogue import UnreadableValue
from shardfmt.format.lenient_text import MAX_TYPED_BYTES, read_typed_json
from shardfmt.format.strict_json import Json, damaged, short_repr
from shardfmt.interop.dcp.metadata import METADATA
from shardfmt.interop.dcp.read import open_dcp, read_dcp
from shardfmt.interop.megatron.common import CLASSES, arguments
from shardfmt.interop.megatron.items import OBJECT_KEY
from shardfmt.interop.megatron.legacy import open_legacy
from shardfmt.interop.megatron.names import size_in
from shardfmt.interop.megatron.rank_folders import OPTIMIZER_FILE, RANK_FOLDER, SIZE_KEYS
from shardfmt.interop.megatron.torch_dist import COMMON, open_torch_dist
from shardfmt.interop.torch_save.read import read_torch_file
from shardfmt.storage import Listing, Store

_BACKEND_FILE = "metadata.json"


def is_megatron(listing: Listing) -> bool:
    """Other programs write a `metadata.json` or a `common.pt` too, so one of them alone does not decide."""
    marks = {_BACKEND_FILE, COMMON, METADATA} & listing.files.keys()
    return len(marks) >= 2 or any(map(RANK_FOLDER.fullmatch, listing.folders))


def open_megatron(store: Store, listing: Listing) -> Source:
    """A DCP folder that only happens to have a `metadata.json` or a `common.pt` opens as plain DCP."""
    if METADATA not in listing.files and any(map(RANK_FOLDER.fullmatch, listing.folders)):
        return open_legacy(store, listing)
    backend = _read_backend(store, listing)
    if not backend and COMMON not in listing.files:
        return open_dcp(store, listing)
    kind = backend.get("sharded_backend", "torch_dist"), backend.get("sharded_backend_version", 1)
    if kind != ("torch_dist", 1):
        raise UnsupportedError(
            f"{store.url()} is in Megatron's format {short_repr(kind[0])}, version {short_repr(kind[1])}, "
            "and only torch_dist 1 is read; let Megatron convert it, with --ckpt-convert-format torch_dist"
        )
    if METADATA not in listing.files:
        raise NotFoundError(
            f"{store.url()} holds no checkpoint: it has no {METADATA}, so its save is running or never "
            "finished, or that hidden file was lost in a copy"
        )
    stored = read_dcp(store, allowed=CLASSES)
    if not backend and not any(map(OBJECT_KEY.fullmatch, stored.items)):
        return open_dcp(store, listing)
    source = open_torch_dist(store, listing, stored)
    if backend:
        source.catalogue.read_files.add(_BACKEND_FILE)
    else:
        fault = (
            f"it has no valid {_BACKEND_FILE}, which Megatron writes last, so its save may not have finished"
        )
        source.catalogue.values[_BACKEND_FILE] = UnreadableValue(
            str(damaged(store.url(), fault)), damaged=True
        )
        source.catalogue.notices.append(fault)
    return source


def _read_backend(store: Store, listing: Listing) -> dict[str, Json]:
    """What `metadata.json` says, or nothing if it is absent or another program's."""
    if not 0 < listing.files.get(_BACKEND_FILE, 0) <= MAX_TYPED_BYTES:
        return {}
    try:
        backend = read_typed_json(store.read(_BACKEND_FILE, MAX_TYPED_BYTES))
    except DamagedError:
        return {}
    return backend if type(backend) is dict and "sharded_backend" in backend else {}


def why_a_shard(source: Source, name: str) -> str | None:
    """Why a file that was opened alone is only part of a checkpoint, or None if it has all weights."""
    parent, folder = source.store.split()
    saved = read_torch_file(source.store, name, allowed=CLASSES)
    args = arguments(saved) if isinstance(saved, dict) else {}
    is_split = any(size_in(args, key) > 1 for key in SIZE_KEYS)
    if RANK_FOLDER.fullmatch(folder) and not args:
        is_split = list(filter(RANK_FOLDER.fullmatch, parent.list().folders)) != ["mp_rank_00"]
    if name != OPTIMIZER_FILE and not is_split:
        return None
    return "it is one rank's file of a Megatron checkpoint; name the folder iter_N, which has all ranks"
