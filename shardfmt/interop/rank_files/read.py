"""Opens a folder with one `torch.save` file for each rank, such as `model_world_size_8_rank_0.pt`."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, NotFoundError, UnsupportedError, list_some
from shardfmt.format.catalogue import Blob, Catalogue
from shardfmt.format.strict_json import damaged
from shardfmt.interop.hf.files import is_companion
from shardfmt.interop.rank_files.merge import RankMerger, holds, same_tensor
from shardfmt.interop.rank_files.shards import SHARD_CLASSES, is_shard
from shardfmt.interop.single_file.read import as_state
from shardfmt.interop.torch_save.flatten import named_children
from shardfmt.interop.torch_save.read import read_torch_file, small_read_threads
from shardfmt.interop.torch_save.tensors import FileTensor
from shardfmt.storage import Listing, Store

FSDP = "fsdp"

_ENDING = r"\.(?:pt|pth|bin|ckpt)"
_RANKED = re.compile(
    r"(?P<before>[^.].*?|)[-_.]?(?:world_size_(?P<world>\d{1,7})_)?(?<![a-z])rank[-_]?(?P<rank>\d{1,6})"
    rf"(?:[-_]of[-_](?P<of>\d{{1,7}}))?[-_.]?(?P<after>\D.*?|){_ENDING}",
    re.ASCII,
)
# The library torch_checkpointing, which torchtitan can save with, only numbers its files.
_NUMBERED = re.compile(r"(?P<before>[^.].*)_(?P<rank>\d{1,6})\.pt", re.ASCII)
_NUMBERED_METADATA = "metadata.pkl"  # it does not write this with every save
_NUMBERED_MARKERS = {_NUMBERED_METADATA, "model_0.pt"}
_RANK = re.compile(r"rank[-_]?([0-9]{1,6})")
_LLAMA_SHARD = re.compile(r"consolidated\.(?P<rank>\d\d)\.pth")
_USUAL_NAMES = {"optim": "optimizer"}
_CONFIG_FOLDER = "huggingface"  # where verl keeps the model's config and tokenizer


class RankFiles(NamedTuple):
    """The files in which the ranks have saved one object."""

    files: dict[int, str]
    world_sizes: set[int]
    """Those that the files' names state."""


def group_rank_files(names: Iterable[str]) -> dict[str, RankFiles]:
    """The files with a rank in their names, by what is left of a name without it."""
    listed = list(names)
    may_be_numbered = not _NUMBERED_MARKERS.isdisjoint(listed)
    groups: dict[str, RankFiles] = {}
    for name in listed:
        match = _RANKED.fullmatch(name)
        if match is None and may_be_numbered:
            match = _NUMBERED.fullmatch(name)
        if match is None:
            continue
        parts = match.groupdict()
        stem = "_".join(filter(None, (parts["before"], parts.get("after"))))
        group = groups.setdefault(stem, RankFiles({}, set()))
        group.world_sizes.update(int(size) for size in (parts.get("world"), parts.get("of")) if size)
        if group.files.setdefault(int(parts["rank"]), name) != name:
            group.world_sizes.add(0)  # two files for one rank, which no world size fits
    return groups


def has_rank_files(listing: Listing) -> bool:
    return bool(group_rank_files(listing.files))


def open_rank_files(store: Store, listing: Listing) -> Source:
    """Each group of files appears under its name. The keys of a lone group appear as those of one file do."""
    source = Source(store, Catalogue(FSDP, ""))
    merger = RankMerger(source)
    groups = group_rank_files(listing.files)
    _refuse_mere_numbers(store, listing, groups)
    state: dict[Any, Any] = {}
    for stem, group in groups.items():
        trees = read_group(source, group)
        _refuse_unplaced(source, trees, group)
        if len(groups) == 1:
            states = {rank: as_state(tree, store.url(group.files[rank])) for rank, tree in trees.items()}
            state = merger.merge_states(states, group.files)
        else:
            name = _USUAL_NAMES.get(stem, stem or "state")
            state[name] = _without_wrapper(name, merger.merge(trees, group.files))
    check_complete(source, merger)
    merger.add(state)
    if _NUMBERED_METADATA in listing.files:
        source.catalogue.left_behind[_NUMBERED_METADATA] = "it only repeats where each shard lies"
    for folder in ("", f"{_CONFIG_FOLDER}/"):
        for name in filter(is_companion, store.list(folder.rstrip("/")).files):
            source.catalogue.attachments.setdefault(name, Blob(folder + name))
    return source


def _refuse_mere_numbers(store: Store, listing: Listing, groups: dict[str, RankFiles]) -> None:
    """A number in a file's name may as well be an epoch, or the rank of a LoRA. Only shards rule that out."""
    if _NUMBERED_METADATA in listing.files:
        return
    files = [name for group in groups.values() for name in group.files.values()]
    if any(0 in group.files and _RANKED.fullmatch(group.files[0]) for group in groups.values()):
        return
    if not holds(read_torch_file(store, min(files)), is_shard):
        raise NotFoundError(
            f"{store.url()} holds no checkpoint: it has {list_some(sorted(files), 3)}; to read a file of "
            "torch.save, name that file"
        )


def _without_wrapper(name: str, tree: Any) -> Any:
    """What a file of the model holds, whether it was saved as `state` or as `{"model": state}`."""
    if isinstance(tree, dict) and list(tree) == [name]:
        return tree[name]
    return tree


def read_group(source: Source, group: RankFiles) -> dict[int, Any]:
    """What each rank has saved, in the order of the ranks."""
    store, files = source.store, group.files
    if len(group.world_sizes) > 1 or 0 in group.world_sizes:
        raise damaged(
            store.url(), f"it mixes the files of several saves: {list_some(sorted(files.values()))}"
        )
    ranks = range(max(max(files) + 1, *group.world_sizes, 0))
    if missing := [rank for rank in ranks if rank not in files]:
        raise damaged(
            store.url(), f"beside {files[min(files)]}, it lacks the files of ranks {list_some(missing)}"
        )
    source.catalogue.read_files.update(files.values())
    trees = run_all(
        lambda rank: read_torch_file(store, files[rank], allowed=SHARD_CLASSES),
        ranks,
        small_read_threads(store),
    )
    return dict(zip(ranks, trees, strict=True))


def check_complete(source: Source, merger: RankMerger) -> None:
    """Refuse a folder whose files do not add up to whole tensors."""
    if merger.incomplete:
        fault = f"the shards of {list_some(merger.incomplete, 3)} do not add up: a rank's file is missing"
        raise damaged(source.store.url(), f"{fault}, or comes from another save")


def _refuse_unplaced(source: Source, trees: dict[int, Any], group: RankFiles) -> None:
    """Refuse a model that the ranks hold in plain tensors, of which nothing says how they fit together."""
    if len(trees) < 2 or holds(trees[0], is_shard) or "optim" in group.files[0]:
        return
    if _mostly_differ(source, trees[0], trees[1]):
        raise UnsupportedError(
            f"{source.store.url()} has different plain tensors in {group.files[0]} and {group.files[1]}, and "
            "nothing says where each belongs. Load them with the program that saved them, and save them again"
        )


def _floating_tensors(node: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], FileTensor]:
    if isinstance(node, FileTensor):
        return {path: node} if node.dtype.floating and node.shape else {}
    found = {}
    for key, child in (named_children(node) or {}).items():
        if "optim" not in str(
            key
        ):  # under ZeRO-1, the ranks' models are whole though their optimizers differ
            found.update(_floating_tensors(child, (*path, key)))
    return found


def _mostly_differ(source: Source, first: Any, second: Any) -> bool:
    """Replicas of a model differ in a few buffers at most, and its shards in nearly all of their elements."""
    others = _floating_tensors(second)
    differing = equal = 0
    for path, tensor in _floating_tensors(first).items():
        if path in others and same_tensor(source, tensor, others[path]):
            equal += math.prod(tensor.shape)
        else:
            differing += math.prod(tensor.shape)
    return differing > equal


def why_a_shard(source: Source, name: str) -> str | None:
    """Why a file with a rank in its name is not a whole model, judged by the file of another rank."""
    names = source.store.list().files
    if _LLAMA_SHARD.fullmatch(name):
        if len(list(filter(_LLAMA_SHARD.fullmatch, names))) == 1 and name == "consolidated.00.pth":
            return None
        return f"{name} is one tensor-parallel shard of a Llama release; use its Hugging Face form"
    if name.endswith(".safetensors"):  # as inference engines save tensor-parallel shards
        alike = [other for other in names if _RANK.sub("", other) == _RANK.sub("", name)]
        if len(alike) > 1 and any(int(rank) == 0 for other in alike for rank in _RANK.findall(other)):
            return (
                f"{name} is the file of one rank among {len(alike)}; use the model that they were made from"
            )
    for group in group_rank_files(names).values():
        siblings = [other for other in group.files.values() if other != name]
        if name in group.files.values() and siblings and 0 in group.files:
            try:
                trees = [read_torch_file(source.store, file) for file in (name, siblings[0])]
            except (DamagedError, UnsupportedError):
                return f"{name} is one rank's file, and that of another, {siblings[0]}, cannot be read"
            if _mostly_differ(source, *trees):
                return f"{name} holds one rank's tensors, which differ from those in {siblings[0]}"
    return None
