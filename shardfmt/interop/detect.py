"""Finds out what a location holds, and opens it. A format's reader is imported only once it is needed."""

import re

from shardfmt.engine.source import Source
from shardfmt.errors import NotFoundError, some
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST, decode_manifest, is_manifest
from shardfmt.format.strict_json import blame
from shardfmt.storage import Listing, Location, Store, open_store

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_DCP_METADATA = ".metadata"
_INDEXES = (".safetensors.index.json", ".bin.index.json")
_NANOTRON_METADATA = "checkpoint_metadata.json"
_LATEST = "latest.txt"
# Each of these stands for its folder.
_ENTRY_FILES = (MANIFEST, _DCP_METADATA, _NANOTRON_METADATA, _LATEST)
_TORCH_ENDINGS = (".pt", ".pth", ".bin", ".ckpt")
_HEAD_BYTES = 16


def open_source(location: Location) -> Source:
    """The checkpoint at `location`, or the latest one of the run there. Its `store` is its folder."""
    store = open_store(location)
    return _open_own(store) or _open_foreign(store, may_be_run=True)


def _open_own(store: Store) -> Source | None:
    try:
        data = store.read(MANIFEST, MAX_MANIFEST_BYTES)
    except NotFoundError:
        return None
    # Beside our data, even a manifest that is damaged beyond recognition is ours.
    if not is_manifest(data) and not any(map(_DATA_FOLDER.fullmatch, store.list().folders)):
        return None
    with blame(store.url(MANIFEST)):
        return Source(store, decode_manifest(data))


def _open_foreign(store: Store, may_be_run: bool) -> Source:
    from shardfmt.engine.output import UNFINISHED, is_unfinished

    listing = store.list()
    if not any(listing):
        return _open_file(store)
    if is_unfinished(store, listing):
        raise NotFoundError(
            f"{store.url()} holds unfinished output, as {UNFINISHED} tells: its job is still running, or was "
            "killed and must be run again"
        )
    if may_be_run and (latest := _latest(store, listing)):
        return _open_own(latest) or _open_foreign(latest, may_be_run=False)
    return _open_folder(store, listing)


def _latest(store: Store, listing: Listing) -> Store | None:
    """The latest checkpoint, if this is a run folder."""
    from shardfmt.engine.run import is_run, latest_checkpoint

    if is_run(store, listing):
        return latest_checkpoint(store)
    if _LATEST in listing.files:
        from shardfmt.interop.nanotron import latest_step

        return latest_step(store)
    return None


def _is_weights(name: str) -> bool:
    """A trainer leaves other `.bin` files, such as its arguments, beside those of the model."""
    is_bin = name.startswith("pytorch_model") and name.endswith(".bin")
    return is_bin or (name.endswith((".safetensors", *_INDEXES)) and not name.startswith("."))


def foreign_contents(listing: Listing) -> str | None:
    """What a folder with this listing opens as, unless that is nothing or a shardfmt checkpoint."""
    files = listing.files
    if MANIFEST in files:
        return None
    marks = {
        _LATEST: "a nanotron run",
        _DCP_METADATA: "a DCP checkpoint",
        _NANOTRON_METADATA: "a nanotron checkpoint",
    }
    weights = (f"the weights {name}" for name in files if _is_weights(name))
    return next((kind for mark, kind in marks.items() if mark in files), None) or next(weights, None)


def _open_folder(store: Store, listing: Listing) -> Source:
    if _DCP_METADATA in listing.files:
        from shardfmt.interop.dcp import open_dcp

        return open_dcp(store)
    from shardfmt.interop.nanotron import is_nanotron, open_nanotron

    if is_nanotron(listing):
        return open_nanotron(store)
    if any(map(_is_weights, listing.files)):
        from shardfmt.interop.hf import open_hf

        return open_hf(store, listing)
    raise NotFoundError(f"{store.url()} holds no checkpoint: {_describe(store, listing)}")


def _open_file(location: Store) -> Source:
    store, name = location.split()
    size = store.size(name) if name else None
    if size is None:
        raise NotFoundError(f"{location.url()} holds no checkpoint: it does not exist, or is empty")
    if name in _ENTRY_FILES:
        return open_source(store)
    if name.endswith(_INDEXES):
        from shardfmt.interop.hf import open_hf

        return open_hf(store, store.list(), name)
    from shardfmt.interop.safetensors_files import open_safetensors, refuse_pointer

    refuse_pointer(store, name, size)
    buffer = memoryview(bytearray(_HEAD_BYTES))
    head = bytes(buffer[: store.read_into(name, 0, [buffer])])
    # A header's length may start with any bytes, those of a zip file or a pickle too. Its upper half is zero.
    if head[4:9] == b"\0\0\0\0{" or name.lower().endswith(".safetensors"):
        return _at(location, open_safetensors(store, name, size))
    if head.startswith((b"PK", b"\x80")) or name.lower().endswith(_TORCH_ENDINGS):
        from shardfmt.interop.single_file import open_torch

        return _at(location, open_torch(store, name))
    raise NotFoundError(
        f"{location.url()} is neither a safetensors file nor one of torch.save: it has {size} bytes, and "
        f"starts with {head!r}. For a checkpoint of several files, name their folder"
    )


def _at(file: Store, source: Source) -> Source:
    source.url = file.url()
    return source


def _describe(store: Store, listing: Listing) -> str:
    """What a folder holds in place of a checkpoint, and what to do about it."""
    files, folders = listing
    if any(map(_DATA_FOLDER.fullmatch, folders)):
        return f"it has data but no {MANIFEST}, so a save is still running or never finished"
    if f"__0{_DCP_METADATA}" in files:
        return "DCP saved it with use_collectives=False, and that form is not read; save it again without"
    if any(name.endswith(".distcp") for name in files):
        return f"it has DCP's data files but no {_DCP_METADATA}, so that save is running or never finished"
    if torch_files := [name for name in files if name.endswith(_TORCH_ENDINGS)]:
        return f"it has {some(torch_files, 3)}; to read a file of torch.save, name that file"
    if "snapshots" in folders and (revisions := store.list("snapshots").folders):
        return f"it is a model's folder in the Hub cache; name a revision, such as snapshots/{revisions[0]}"
    note = f" ({MANIFEST} belongs to another program)" if MANIFEST in files else ""
    return (
        f"it has {some([*files, *(f'{name}/' for name in folders)])}{note}. Name the folder of a shardfmt, "
        "nanotron, DCP or Hugging Face checkpoint, or a safetensors or torch.save file"
    )
