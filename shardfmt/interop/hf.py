"""Reads a Hugging Face folder: one file of weights or several with an index, a config and a tokenizer."""

import re
from collections.abc import Collection, Mapping
from functools import partial

from shardfmt.engine.files import read_safetensors_header
from shardfmt.engine.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import NotFoundError, some
from shardfmt.format.catalogue import Blob, Catalogue
from shardfmt.format.strict_json import blame, brief, damaged, expect, field
from shardfmt.format.typed import MAX_TYPED_BYTES, read_typed_json
from shardfmt.interop.hf_config import COMPANION, CONFIG, HEAD, read_config, ties_head
from shardfmt.interop.safetensors_files import (
    MODEL,
    add_entries,
    open_safetensors,
    refuse_pointer,
    weight_name,
)
from shardfmt.storage import Listing, Store

HF = "hf"
WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"

_BIN_WEIGHTS = "pytorch_model.bin"  # what transformers wrote, with torch.save, before it used safetensors
_SHARD = re.compile(r"(.+)-([0-9]{1,6})-of-([0-9]{1,6})\.(?:safetensors|bin)")
_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight")
_WITH_HEAD = ("ForCausalLM", "LMHeadModel")

_Keys = Mapping[str, Collection[str]]  # of the tensors in each file


def open_hf(store: Store, listing: Listing, index: str | None = None) -> Source:
    """`index` chooses among several models in one folder. One file with no config is plain safetensors."""
    visible = [name for name in listing.files if not name.startswith(".")]  # macOS leaves `._` twins
    safe = any(
        name.endswith((".safetensors", ".safetensors.index.json")) for name in ([index] if index else visible)
    )
    usual, ending = (WEIGHTS, ".safetensors") if safe else (_BIN_WEIGHTS, ".bin")
    present = [name for name in visible if name.endswith(ending)]
    index = index or _choose_index(store, visible, usual, ending)
    homes = None if index is None else _read_index(store, index, present)
    files = _unindexed(store, present, usual) if homes is None else sorted(set(homes.values()))
    others = [name for name in present if name not in files]
    _refuse_strays(store, files, others, index)
    for file in files:
        refuse_pointer(store, file, listing.files[file])
    if index or CONFIG in visible or len(files) > 1 or not safe:
        source = Source(store, Catalogue(HF, ""))
        sizes = {file: listing.files[file] for file in files}
        _check_keys(store, _add_safetensors(source, sizes) if safe else _add_bins(source, files), homes)
    else:
        source = open_safetensors(store, files[0], listing.files[files[0]])
    catalogue = source.catalogue
    catalogue.attachments = {name: Blob(name) for name in visible if COMPANION.fullmatch(name)}
    if others:
        catalogue.notices.append(f"{some(others)}: not part of this model, so not read")
    _tie_head(source)
    return source


def _choose_index(store: Store, names: Collection[str], usual: str, ending: str) -> str | None:
    indexes = [name for name in names if name.endswith(f"{ending}.index.json")]
    if f"{usual}.index.json" in indexes:
        return f"{usual}.index.json"
    if usual in names:
        return None
    if len(indexes) > 1:
        raise NotFoundError(f"{store.url()} holds several models; name one of {some(indexes)}")
    return next(iter(indexes), None)


def _read_index(store: Store, index: str, present: Collection[str]) -> dict[str, str]:
    """The file of each tensor. A name is only ever looked up in the folder's listing."""
    data = store.read(index, MAX_TYPED_BYTES)
    with blame(store.url(index)):
        listed = field(read_typed_json(data), "weight_map", dict)
        homes = {key: expect(file, str, "a file name") for key, file in listed.items()}
    if not homes:
        raise damaged(store.url(index), "it lists no tensor")
    if missing := sorted(set(homes.values()).difference(present)):
        raise damaged(store.url(), f"{index} lists {some(map(brief, missing))}, which the folder lacks")
    return homes


def _unindexed(store: Store, present: list[str], usual: str) -> list[str]:
    """The files of a model that has no index. Numbered shards say themselves how many there must be."""
    if usual in present:
        return [usual]
    shards = [found for name in present if (found := _SHARD.fullmatch(name))]
    if not shards and len(present) == 1:
        return present
    if len({found[1] for found in shards}) != 1:
        raise NotFoundError(
            f"{store.url()} holds {some(present)}, and no index says which belong together; name one file"
        )
    numbers, totals = sorted(int(found[2]) for found in shards), {int(found[3]) for found in shards}
    if totals != {len(shards)} or numbers != list(range(1, len(shards) + 1)):
        names = some(found[0] for found in shards)
        raise damaged(store.url(), f"it has no index, and a shard is missing or stray among {names}")
    return [found[0] for found in shards]


def _refuse_strays(store: Store, files: list[str], others: list[str], index: str | None) -> None:
    """Shards of another save under the same name: nothing tells which of the two the user means."""
    stems = set(map(_stem, files))
    if strays := [name for name in others if _stem(name) in stems]:
        raise damaged(
            store.url(), f"it holds stray weights beside those of {index or files[0]}: {some(strays)}"
        )


def _stem(file: str) -> str:
    shard = _SHARD.fullmatch(file)
    return shard[1] if shard else file.rpartition(".")[0]


def _add_safetensors(source: Source, sizes: Mapping[str, int]) -> _Keys:
    store, catalogue = source.store, source.catalogue
    read = partial(read_safetensors_header, store)
    headers = run_all(lambda file: read(file, sizes[file]), sizes, source.threads if store.remote else 1)
    for file, (spans, metadata) in zip(sizes, headers, strict=True):
        with blame(store.url(file)):
            add_entries(catalogue, file, spans, metadata)
    catalogue.aliases = {name: to for name, to in catalogue.aliases.items() if name not in catalogue.tensors}
    return {file: spans.keys() for file, (spans, _) in zip(sizes, headers, strict=True)}


def _add_bins(source: Source, files: list[str]) -> _Keys:
    from shardfmt.interop.pickles import MAPPINGS
    from shardfmt.interop.torch_file import read_torch_file
    from shardfmt.interop.trees import add_tree

    trees = {file: read_torch_file(source.store, file) for file in files}
    for file, tree in trees.items():
        if type(tree) not in MAPPINGS or {*map(type, tree)} != {str}:
            raise damaged(source.store.url(file), "it holds no state dict")
    add_tree(source, {MODEL: {key: item for tree in trees.values() for key, item in tree.items()}})
    return trees


def _check_keys(store: Store, keys: _Keys, homes: Mapping[str, str] | None) -> None:
    """Each tensor lies in one file, and where there is an index, in the file that it names."""
    seen: set[str] = set()
    for file, held in keys.items():
        if foreign := [key for key in held if key in seen or (homes and homes.get(key) != file)]:
            fault = f"it holds {some(map(brief, foreign), 3)}, which belongs in another file or in none"
            raise damaged(store.url(file), fault)
        seen.update(held)
    for key, file in (homes or {}).items():
        if key not in seen:
            raise damaged(store.url(file), f"it lacks {brief(key)}, which the index places in it")


def _tie_head(source: Source) -> None:
    """transformers leaves a tied head out of the files, and only the config tells of it."""
    catalogue, config = source.catalogue, read_config(source)
    if config is None or not ties_head(config) or catalogue.tensor(weight_name(HEAD)):
        return
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and not any(str(name).endswith(_WITH_HEAD) for name in classes):
        return
    for embedding in map(weight_name, _EMBEDDINGS):
        if embedding in catalogue.tensors:
            catalogue.aliases[weight_name(HEAD)] = embedding
