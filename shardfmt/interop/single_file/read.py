"""Opens one file, of safetensors or of `torch.save`, as a checkpoint."""

from typing import Any

from shardfmt.engine.read.headers import read_range
from shardfmt.engine.read.source import Source
from shardfmt.errors import NotFoundError, UnsupportedError, list_some
from shardfmt.format.catalogue import Catalogue
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.format.safetensors import LENGTH_BYTES
from shardfmt.interop.rank_files.merge import RankMerger, holds
from shardfmt.interop.rank_files.shards import SHARD_CLASSES, is_shard
from shardfmt.interop.single_file.index import INDEX_KEY, open_indexed
from shardfmt.interop.single_file.safetensors import MODEL, open_safetensors, refuse_pointer
from shardfmt.interop.torch_save.allow_list import Record, Refused
from shardfmt.interop.torch_save.flatten import add_tree
from shardfmt.interop.torch_save.read import container_of, read_archive, read_torch_file
from shardfmt.interop.torch_save.tensors import FileTensor, Subclassed
from shardfmt.interop.torch_save.unpickler import MAPPINGS
from shardfmt.interop.torch_save.zip import Archive
from shardfmt.storage import Store
from shardfmt.torch_compat import EXTRA_STATE

TORCH = "torch"
TORCH_ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
HEAD_BYTES = 16

_JSON_STARTS = (b"{", b" ", b"\t", b"\r", b"\n")


def starts_as_safetensors(head: bytes) -> bool:
    """A header's length may start with any bytes, those of a zip file or a pickle too.

    Its upper half is zero.
    """
    return head[4:LENGTH_BYTES] == b"\0\0\0\0" and head[LENGTH_BYTES : LENGTH_BYTES + 1] in _JSON_STARTS


def open_file(store: Store, name: str, size: int) -> Source:
    """Open the file `name`, whose first bytes say which kind it is."""
    refuse_pointer(store, name, size)
    head = read_range(store, name, 0, min(size, HEAD_BYTES))
    if starts_as_safetensors(head) or name.lower().endswith(".safetensors"):
        return open_safetensors(store, name, size)
    if head.startswith((b"PK", b"\x80")) or name.lower().endswith(TORCH_ENDINGS):
        return open_torch(store, name)
    if head.startswith(b"GGUF"):
        raise UnsupportedError(
            f"{store.url(name)} is a GGUF file, which is not read; use the model it was made from"
        )
    raise NotFoundError(
        f"{store.url(name)} is neither a safetensors file nor one of torch.save: it has {size} bytes, and "
        f"starts with {head!r}. For a checkpoint of several files, name their folder"
    )


def open_torch(store: Store, name: str) -> Source:
    """A state dict from `torch.save`. That of a single module appears under `model/`."""
    if container_of(store, name, 0, store.size(name) or 0) != "zip":
        tree = read_torch_file(store, name, allowed=SHARD_CLASSES)
    else:
        archive = Archive(store, name)
        tree = read_archive(archive, SHARD_CLASSES)
        if INDEX_KEY in archive.records:
            return open_indexed(store, name, TORCH, archive.read(INDEX_KEY, MAX_BLOB_BYTES), tree)
    source = Source(store, Catalogue(TORCH, "", read_files={name}))
    state = as_state(tree, store.url(name))
    if not any(holds(node, is_shard) for node in state.values()):
        add_tree(source, state)
        return source
    merger = RankMerger(source)  # with one rank, or if they are replicated, its shards are whole tensors
    merger.add(merger.merge_states({0: state}, {0: name}))
    if merger.incomplete:
        source.catalogue.shard_of = (
            f"{name} holds one rank's shards of {list_some(merger.incomplete, 3)}; name the folder that has "
            "the files of all ranks, each with `rank` and its number in its name"
        )
    return source


def as_state(tree: Any, url: str) -> dict[Any, Any]:
    """What a file of `torch.save` holds, under the keys that it gets in a catalogue."""
    if type(tree) not in MAPPINGS:
        raise UnsupportedError(
            f"{url} holds {_kind_of(tree)}, not a dict with names as its keys; save a state dict, such as "
            "model.state_dict()"
        )
    if tree and all(_belongs_to_a_module(key, item) for key, item in tree.items()):
        return {MODEL: tree}
    state = {}
    for key, item in tree.items():
        if isinstance(key, Refused):  # such as an enum. The item goes with its key, and the others stay
            state[key.name] = key
        elif type(key) in (str, int):
            state[key] = item
        else:
            raise UnsupportedError(
                f"{url} has {_kind_of(key)} as a key; save a dict with names as its keys, such as a state "
                "dict"
            )
    return state


def _kind_of(node: object) -> str:
    if isinstance(node, Refused | Record):
        return node.name
    if isinstance(node, FileTensor):
        return "a tensor"
    return f"a {type(node).__name__}"


def _belongs_to_a_module(key: object, item: object) -> bool:
    if type(key) not in (str, int):
        return False
    if isinstance(item, FileTensor | Subclassed):
        return True
    is_unusual_tensor = isinstance(item, Refused) and item.name.startswith(("torch.", "a tensor"))
    return is_unusual_tensor or str(key).endswith(EXTRA_STATE)
