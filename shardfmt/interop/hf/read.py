"""Reads a Hugging Face folder: one file of weights or several with an index, a config and a tokenizer."""

import re
from collections.abc import Collection, Mapping

from shardfmt.engine.read.headers import read_safetensors_header
from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import NotFoundError, list_some
from shardfmt.format.catalogue import Blob, Catalogue
from shardfmt.format.lenient_text import MAX_TYPED_BYTES, read_typed_json
from shardfmt.format.strict_json import damaged, expect, field, reading_file, short_repr
from shardfmt.format.versions import FORMAT
from shardfmt.interop.families.config import CONFIG, read_config
from shardfmt.interop.families.layouts import EMBEDDING, HEAD
from shardfmt.interop.families.table import ties_head
from shardfmt.interop.hf.files import INDEX, attach_companions
from shardfmt.interop.single_file.safetensors import (
    MODEL,
    SAFETENSORS,
    add_entries,
    open_safetensors,
    refuse_pointer,
    weight_name,
)
from shardfmt.storage import Listing, Store

HF = "hf"

_USUAL_SAFETENSORS = "model.safetensors"
_USUAL_BIN = "pytorch_model.bin"  # what transformers wrote, with torch.save, before it used safetensors
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{1,6})-of-(?P<total>[0-9]{1,6})\.(?:safetensors|bin)")

# For each name that a file may give the embedding, that of the head which may be tied to it.
_TIED_HEADS = {
    EMBEDDING: HEAD,
    "transformer.wte.weight": HEAD,
    f"language_model.{EMBEDDING}": f"language_model.{HEAD}",
}
_CLASSES_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "Gemma3ForConditionalGeneration")

_KeysByFile = Mapping[str, Collection[str]]


def open_hf(store: Store, listing: Listing, index: str | None = None) -> Source:
    """Open the model in a folder. One safetensors file with no config opens as just that.

    Args:
        index: The index of the model to open, in a folder that holds several.
    """
    visible = [name for name in listing.files if not name.startswith(".")]  # macOS leaves `._` twins
    is_safetensors = _takes_safetensors([index] if index else visible)
    usual_name, ending = (_USUAL_SAFETENSORS, ".safetensors") if is_safetensors else (_USUAL_BIN, ".bin")
    candidates = [name for name in visible if name.endswith(ending)]

    index = index or _choose_index(store, visible, usual_name, ending)
    if index is None:
        weight_map = None
        files = _files_without_index(store, candidates, usual_name)
    else:
        weight_map = _read_index(store, index, candidates)
        files = sorted(set(weight_map.values()))
    _refuse_strays(store, files, candidates, index)
    for file in files:
        refuse_pointer(store, file, listing.files[file])

    keys: _KeysByFile = {}
    if is_safetensors and index is None and len(files) == 1 and CONFIG not in visible:
        source = open_safetensors(store, files[0], listing.files[files[0]])
    else:
        source = Source(store, Catalogue(HF, ""))
        if is_safetensors:
            keys = _add_safetensors(source, {file: listing.files[file] for file in files})
        else:
            keys = _add_bins(source, files)

    source.catalogue.read_files.update(files, [index] if index else [])
    if index is None and len(files) > 1:
        source.catalogue.notices.append(
            f"{list_some(files, 2)} have no *.index*.json, without which from_pretrained does not find them"
        )
    attach_companions(source, listing)
    _tie_head(source)
    _check_keys(source, keys, weight_map)
    return source


def first_weight_file(source: Source) -> tuple[str, dict[str, str]]:
    """The name and the header's metadata of the first safetensors file of a model. Empty for other sources.

    Some consumers depend on that metadata: diffusers keeps the scale of a LoRA there, and torchao its
    quantization. Our own notes and those of tied tensors are left out.
    """
    catalogue = source.catalogue
    first = next((piece.file for tensor in catalogue.tensors.values() for piece in tensor.pieces), "")
    if catalogue.format not in (HF, SAFETENSORS) or not first.endswith(".safetensors"):
        return "", {}
    spans, metadata = read_safetensors_header(source.store, first, source.blob_size(Blob(first)))
    return first, {
        key: text for key, text in metadata.items() if text not in spans and not key.startswith(FORMAT)
    }


def _takes_safetensors(names: Collection[str]) -> bool:
    """As in transformers, pickles under the usual name come before safetensors under another."""
    if CONFIG in names:
        for usual_name in (_USUAL_SAFETENSORS, _USUAL_BIN):
            if usual_name in names or f"{usual_name}.index.json" in names:
                return usual_name == _USUAL_SAFETENSORS
    return any(name.endswith(".safetensors") for name in names) or bool(_indexes(names, ".safetensors"))


def _indexes(names: Collection[str], ending: str) -> list[str]:
    return [name for name in names if (found := INDEX.fullmatch(name)) and found["ending"] == ending]


def _choose_index(store: Store, names: Collection[str], usual_name: str, ending: str) -> str | None:
    indexes = _indexes(names, ending)
    if f"{usual_name}.index.json" in indexes:
        return f"{usual_name}.index.json"
    if usual_name in names:
        return None
    indexes = [name for name in indexes if name.endswith(".index.json")] or indexes  # variants come last
    if len(indexes) > 1:
        raise NotFoundError(f"{store.url()} holds several models; name one of {list_some(indexes)}")
    return next(iter(indexes), None)


def _read_index(store: Store, index: str, candidates: Collection[str]) -> dict[str, str]:
    """The file of each tensor. A name from the index is only ever looked up in the folder's listing."""
    data = store.read(index, MAX_TYPED_BYTES)
    with reading_file(store.url(index)):
        listed = field(read_typed_json(data), "weight_map", dict)
        weight_map = {key: expect(file, str, "a file name") for key, file in listed.items()}
    if not weight_map:
        raise damaged(store.url(index), "it lists no tensor")
    if missing := sorted(set(weight_map.values()).difference(candidates)):
        names = list_some(map(short_repr, missing))
        raise damaged(store.url(), f"{index} lists {names}, which the folder lacks")
    return weight_map


def _files_without_index(store: Store, candidates: list[str], usual_name: str) -> list[str]:
    """The files of a model that has no index. Numbered shards say themselves how many there must be."""
    if usual_name in candidates:
        return [usual_name]
    shards = [found for name in candidates if (found := _SHARD.fullmatch(name))]
    if not shards and len(candidates) == 1:
        return candidates
    if len({shard["stem"] for shard in shards}) != 1:
        raise NotFoundError(
            f"{store.url()} holds {list_some(candidates)}, and no index says which belong together; name "
            "one file"
        )
    names = [shard.string for shard in shards]
    numbers = sorted(int(shard["number"]) for shard in shards)
    totals = {int(shard["total"]) for shard in shards}
    if totals != {len(shards)} or numbers != list(range(1, len(shards) + 1)):
        raise damaged(
            store.url(), f"it has no index, and a shard is missing or stray among {list_some(names)}"
        )
    return names


def _refuse_strays(store: Store, files: list[str], candidates: list[str], index: str | None) -> None:
    """Refuse the shards of another save under the same name: nothing tells which of the two is meant."""
    stems = set(map(_stem, files))
    if strays := [name for name in candidates if name not in files and _stem(name) in stems]:
        raise damaged(
            store.url(), f"it holds stray weights beside those of {index or files[0]}: {list_some(strays)}"
        )


def _stem(file: str) -> str:
    shard = _SHARD.fullmatch(file)
    return shard["stem"] if shard else file.rpartition(".")[0]


def _add_safetensors(source: Source, sizes: Mapping[str, int]) -> _KeysByFile:
    store, catalogue = source.store, source.catalogue
    threads = source.threads if store.remote else 1
    headers = run_all(lambda file: read_safetensors_header(store, file, sizes[file]), sizes, threads)
    keys = {}
    for file, (spans, metadata) in zip(sizes, headers, strict=True):
        with reading_file(store.url(file)):
            add_entries(catalogue, file, spans, metadata)
        keys[file] = spans.keys()
    # One shard may note a name as tied that another stores.
    catalogue.aliases = {name: to for name, to in catalogue.aliases.items() if name not in catalogue.tensors}
    return keys


def _add_bins(source: Source, files: list[str]) -> _KeysByFile:
    # Few folders need the unpickler, so it is imported only for those.
    from shardfmt.interop.torch_save.flatten import add_tree
    from shardfmt.interop.torch_save.read import read_torch_file
    from shardfmt.interop.torch_save.unpickler import MAPPINGS

    state_dicts = {}
    merged = {}
    for file in files:
        state_dict = read_torch_file(source.store, file)
        if type(state_dict) not in MAPPINGS or {type(key) for key in state_dict} != {str}:
            raise damaged(source.store.url(file), "it holds no state dict")
        state_dicts[file] = state_dict
        merged.update(state_dict)
    add_tree(source, {MODEL: merged})
    return state_dicts


def _check_keys(source: Source, keys: _KeysByFile, weight_map: Mapping[str, str] | None) -> None:
    """Each tensor must lie in one file, and where there is an index, in the file that it names."""
    store = source.store
    seen: set[str] = set()
    for file, own_keys in keys.items():
        misplaced = [key for key in own_keys if key in seen or (weight_map and weight_map.get(key) != file)]
        if misplaced:
            names = list_some(map(short_repr, misplaced), 3)
            raise damaged(store.url(file), f"it holds {names}, which belongs in another file or in none")
        seen.update(own_keys)
    for key, file in (weight_map or {}).items():
        if key not in seen and weight_name(key) not in source.catalogue.aliases:  # it may list a tied head
            raise damaged(store.url(file), f"it lacks {short_repr(key)}, which the index places in it")


def _tie_head(source: Source) -> None:
    """Add a tied head as an alias. transformers leaves it out of the files, so only the config tells."""
    catalogue, config = source.catalogue, read_config(source)
    if config is None or not ties_head(config):
        return
    classes = config.get("architectures")
    if (
        isinstance(classes, list)
        and classes
        and not any(str(c).endswith(_CLASSES_WITH_HEAD) for c in classes)
    ):
        return
    for embedding, head in _TIED_HEADS.items():
        if weight_name(embedding) in catalogue.tensors and catalogue.tensor(weight_name(head)) is None:
            catalogue.aliases[weight_name(head)] = weight_name(embedding)
