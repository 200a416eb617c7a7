"""The format `torch_dist`: a DCP folder with stacked tensors, and the rest of the state in `common.pt`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UnsupportedError, UsageError
from shardfmt.format.catalogue import Catalogue, TensorInfo, UnreadableValue
from shardfmt.format.names import join_name
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.interop.dcp.chunks import DcpSource
from shardfmt.interop.dcp.metadata import METADATA
from shardfmt.interop.dcp.read import DCP, DcpItems
from shardfmt.interop.megatron.common import (
    CLASSES,
    add_common,
    add_extra_state,
    add_groups,
    add_steps,
    arguments,
    mesh_of,
)
from shardfmt.interop.megatron.dist_optimizer import read_state
from shardfmt.interop.megatron.items import EXTRA_STATE, OPTIMIZER_KEY, SortedItems
from shardfmt.interop.megatron.names import ARGS, FORMAT, module_order, size_in, split_rule
from shardfmt.interop.megatron.stacked import unstack
from shardfmt.interop.reassembly.owners import ParameterShard
from shardfmt.interop.reassembly.saved import as_dict, plain
from shardfmt.interop.reassembly.state import MODEL, NamedState, add_other_keys, as_value, refuse_optimizer
from shardfmt.interop.torch_save.allow_list import Refused
from shardfmt.interop.torch_save.flatten import Flattener, add_tree
from shardfmt.interop.torch_save.read import read_torch_file
from shardfmt.layout import Hint, Split
from shardfmt.layout.layout import whole_layout
from shardfmt.layout.rules import chunk_count
from shardfmt.storage import Listing, Store

COMMON = "common.pt"

_MOST_EMBEDDED_BYTES = 4 << 20


def open_torch_dist(store: Store, listing: Listing, stored: DcpItems) -> Source:
    """Names what `read_dcp` has found. Of the tensors, it reads only what identifies or checks masters."""
    source = DcpSource(store, Catalogue(FORMAT, stored.version))
    catalogue, items = source.catalogue, SortedItems(stored.items)
    stored.account(catalogue)
    catalogue.former = _as_plain_dcp(store, stored, items)
    common = _read_common(source, listing, items)
    args = arguments(common)

    with reading_file(store.url(METADATA)):
        weights = unstack(items.weights)
    weights = {name: weights[name] for name in sorted(weights, key=module_order)}
    shards = _add_rules(catalogue, weights, args)
    named = NamedState(weights)
    settings = {"optimizer": common.pop("optimizer", None), **items.optimizer_objects}
    try:
        named.state = read_state(source, items, shards, weights, args)
        if named.state:
            add_steps(source, named, settings)
            add_groups(source, named, settings, args)
    except UnsupportedError as error:
        named = NamedState(weights)
        refuse_optimizer(catalogue, str(error))
    named.add_to(catalogue)
    _add_objects(source, items)
    add_common(source, common, settings)
    return source


def _as_plain_dcp(store: Store, stored: DcpItems, items: SortedItems) -> Catalogue:
    """The folder under the names that release 1.0 gave it, which read it as plain DCP."""
    source = DcpSource(store, Catalogue(DCP, stored.version))
    # 1.0 read a gathered optimizer into memory, as one value. That is not done each time a folder is opened.
    stored_bytes = sum(length for ranges in stored.archives.values() for _, length in ranges)
    if stored_bytes > _MOST_EMBEDDED_BYTES:
        reason = "it is too large for a value, and its tensors are now under optimizer/state"
        stored.items.update(dict.fromkeys(items.gathered, UnreadableValue(reason)))
    add_tree(source, stored.nested(source))
    return source.catalogue


def _read_common(source: Source, listing: Listing, items: SortedItems) -> dict[Any, Any]:
    """What no rank has a shard of. Newer releases keep it in the DCP files."""
    store = source.store
    if inside := items.objects.pop("common_state", None):
        saved, url = next(iter(inside.values())), store.url()
    elif COMMON in listing.files:
        saved, url = read_torch_file(store, COMMON, allowed=CLASSES), store.url(COMMON)
        source.catalogue.read_files.add(COMMON)
    else:
        fault = damaged(store.url(), f"it lacks {COMMON}, with the arguments and the optimizer's settings")
        source.catalogue.values[ARGS] = UnreadableValue(str(fault), damaged=True)
        source.catalogue.notices.append(f"{COMMON} is missing, so only the tensors are read")
        return {}
    with reading_file(url):
        common = as_dict(saved, "the common state")
    for key in [key for key in common if re.fullmatch("model[0-9]*", str(key)) and not common[key]]:
        del common[key]  # what is left of the model once its tensors are taken out
    return common


def _add_rules(
    catalogue: Catalogue, weights: dict[str, TensorInfo], args: Mapping[str, Any]
) -> list[ParameterShard]:
    """Set the mesh and each weight's hint. Returns the shards that the tensor-parallel ranks held."""
    shapes = {name: weight.shape for name, weight in weights.items()}
    splits = {name: _as_saved(weight, split_rule(name, shapes, args)) for name, weight in weights.items()}
    widest = max((ranks for _, ranks in splits.values()), default=1)
    pp, tp = (
        size_in(args, "pipeline_model_parallel_size"),
        size_in(args, "tensor_model_parallel_size", widest),
    )
    catalogue.mesh = mesh_of(args, pp, tp)
    shards = []
    for name, (rule, ranks) in splits.items():
        rules = (rule,) if rule else ()
        # Experts may be split over fewer ranks than the rest.
        hint = Hint(catalogue.mesh if ranks == tp or not rule else (("tp", ranks),), rules)
        try:
            layouts = list(hint.layouts(shapes[name]))
            weights[name] = weights[name]._replace(hint=hint)
        except UsageError:  # its chunks are not those of a tensor-parallel split
            layouts = [whole_layout(shapes[name])]
        shards += [ParameterShard(name, layout) for layout in layouts]
    return shards


def _as_saved(weight: TensorInfo, known: Split | None) -> tuple[Split | None, int]:
    """The rule that the weight's chunks show, and over how many ranks. `known` is the usual rule for it."""
    boxes = [piece.layout._boxes[0][1] for piece in weight.pieces]
    for dim in range(len(weight.shape)):
        cuts = len({box[dim] for box in boxes})
        if cuts > 1 and known and known.dim == dim and cuts % chunk_count(known) == 0:
            return known, cuts // chunk_count(known)
        if cuts > 1:
            return Split("tp", dim), cuts
    return known, 1


def _add_objects(source: Source, items: SortedItems) -> None:
    """Enter the objects that ranks and layers saved, each key as one value."""
    tree: dict[str, Any] = {}
    extra_state = {}
    for key, shards in items.objects.items():
        if key.endswith(EXTRA_STATE):
            extra_state[key] = shards
        else:
            tree[key] = Flattener(source).value(plain(shards))
    for key, item in items.others.items():
        if key.endswith(EXTRA_STATE):
            extra_state[key] = {"whole": item}
        elif isinstance(item, Refused) and not OPTIMIZER_KEY.fullmatch(key):  # a weight of an unknown dtype
            source.catalogue.values[join_name(MODEL, key)] = as_value(item)
        else:
            tree[key] = item
    add_extra_state(source, extra_state)
    add_other_keys(source, tree, if_taken="objects")
