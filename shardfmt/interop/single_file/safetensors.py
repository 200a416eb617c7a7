"""Plain safetensors files, whose entries are whole tensors."""

import re
from collections.abc import Mapping

from shardfmt.engine.read.headers import read_safetensors_header
from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Blob, Catalogue, PieceInfo, Placement, TensorInfo, UnreadableValue
from shardfmt.format.names import check_name, join_name
from shardfmt.format.safetensors import Span, UnsupportedSpan
from shardfmt.format.strict_json import damaged, reading_file, short_repr
from shardfmt.format.versions import FORMAT
from shardfmt.interop.hf.files import LORA_METADATA, LORA_METADATA_KEY
from shardfmt.interop.single_file.index import INDEX_KEY, open_indexed_safetensors
from shardfmt.interop.streamed import FRAMEWORK
from shardfmt.layout.layout import whole_layout
from shardfmt.storage import Store

SAFETENSORS = "safetensors"
MODEL = "model"

# Keys of the metadata that show a file's entries to be parts of tensors, and what to do about each.
_SHARD_METADATA = {
    FORMAT: "a shardfmt checkpoint; name the folder that has its manifest.json",
    "local_global_slices_pairs": "a nanotron checkpoint; name the folder of its step",
}
_DCP_METADATA = "DCP_SHARDING_INFO"
_DCP_SHARD = re.compile(r"shard-([0-9]+)-")
_KNOWN_METADATA = {*FRAMEWORK, *_SHARD_METADATA, _DCP_METADATA, "DCP_VERSION", INDEX_KEY}
_POINTER_BYTES = 1024  # Git LFS allows no more


def open_safetensors(store: Store, file: str, size: int) -> Source:
    """Its entries appear under `model/`, unless it is an export of ours that records their former names."""
    catalogue = Catalogue(SAFETENSORS, "")
    spans, metadata = read_safetensors_header(store, file, size)
    if INDEX_KEY in metadata:
        if source := open_indexed_safetensors(store, file, metadata[INDEX_KEY], spans):
            return source
        catalogue.notices.append("its entries changed after it was exported, so they count as plain weights")
    with reading_file(store.url(file)):
        add_entries(catalogue, file, spans, metadata)
    for key, owner in _SHARD_METADATA.items():
        if key in metadata:
            catalogue.shard_of = f"{file} holds shards of {owner}"
    if _DCP_METADATA in metadata and _is_one_dcp_rank(store, file):
        catalogue.shard_of = (
            f"{file} holds one rank's shards; join them with DCP's consolidate_safetensors_files"
        )
    return Source(store, catalogue)


def _is_one_dcp_rank(store: Store, file: str) -> bool:
    """DCP's Hugging Face writer marks whole files as it does shards. Only the names of the files tell."""
    ranks = {match[1] for name in store.list().files if (match := _DCP_SHARD.match(name))}
    return _DCP_SHARD.match(file) is not None and ranks != {"00001"}


def refuse_pointer(store: Store, file: str, size: int) -> None:
    """Refuse the short text that a clone without Git LFS has in place of a file of weights."""
    if size < _POINTER_BYTES and store.read(file, _POINTER_BYTES).startswith(b"version https://git-lfs"):
        raise damaged(store.url(file), "it is a Git LFS pointer, which `git lfs pull` replaces with the data")


def add_entries(
    catalogue: Catalogue, file: str, spans: Mapping[str, Span], metadata: Mapping[str, str]
) -> None:
    """Enter the tensors of a file under `model/`."""
    catalogue.read_files.add(file)
    for key, span in spans.items():
        try:
            name = weight_name(key)
        except UsageError as error:
            catalogue.left_behind[f"an entry of {file} at byte {span.start}"] = str(error)
            continue
        if isinstance(span, UnsupportedSpan):
            catalogue.values[name] = UnreadableValue(span.reason)
        else:
            piece = PieceInfo(whole_layout(span.shape), file, offset=span.start)
            catalogue.tensors[name] = TensorInfo(name, span.dtype, span.shape, Placement([piece]))
    for key, text in metadata.items():
        # The library's `save_model` notes each tied parameter that it drops, with the name that it keeps.
        if "." in key and key not in spans and text in spans and join_name(MODEL, text) in catalogue.tensors:
            catalogue.aliases[weight_name(key)] = weight_name(text)
        elif key == LORA_METADATA_KEY:
            catalogue.attachments[LORA_METADATA] = Blob(file, data=text.encode(errors="replace"))
        elif key not in _KNOWN_METADATA:
            catalogue.left_behind[short_repr(key)] = "the metadata of a safetensors file is not carried over"


def weight_name(key: str) -> str:
    """The name in a catalogue of the weight with this key in a file."""
    return check_name(join_name(MODEL, key))
