"""The legacy format: a folder with each model-parallel rank's state dict, and no record of slices."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UnsupportedError, UsageError, list_some
from shardfmt.format.catalogue import Catalogue, TensorInfo
from shardfmt.format.names import join_name
from shardfmt.format.strict_json import damaged
from shardfmt.interop.megatron.common import add_common, add_extra_state, mesh_of
from shardfmt.interop.megatron.legacy_optimizer import LegacyOptimizer, without_tensors
from shardfmt.interop.megatron.names import (
    EXPERT,
    FORMAT,
    HEAD,
    is_replicated,
    size_in,
    split_dim,
    split_rule,
)
from shardfmt.interop.megatron.rank_folders import read_folders
from shardfmt.interop.reassembly.join import join_shards, without_repeats
from shardfmt.interop.reassembly.samples import Sample, take_sample
from shardfmt.interop.reassembly.saved import as_tensor, plain
from shardfmt.interop.reassembly.state import MODEL, OPTIMIZER, as_value
from shardfmt.interop.torch_save.flatten import Flattener
from shardfmt.interop.torch_save.read import FileTensor
from shardfmt.layout import Hint, Layout, Shape
from shardfmt.layout.layout import as_shape, whole_layout
from shardfmt.storage import Listing, Store
from shardfmt.torch_compat import EXTRA_STATE

_OLD_HEAD = "word_embeddings_for_head.weight"
_WAY_OUT = "let Megatron convert it, with --ckpt-convert-format torch_dist"


def open_legacy(store: Store, listing: Listing) -> Source:
    """Reads each rank's pickles, and a few elements of each tensor."""
    source = Source(store, Catalogue(FORMAT, ""))
    _LegacyReader(source, listing).read()
    return source


class _LegacyReader:
    """Joins the ranks' shards by Megatron's own rules, which go by the parameters' names."""

    def __init__(self, source: Source, listing: Listing) -> None:
        self._source, self._catalogue = source, source.catalogue
        self._folders, self._sizes = read_folders(source, listing)
        self._first = next(iter(self._folders.values()))
        self._args = self._first.args
        self._layouts: dict[str, list[Layout]] = {}
        """For each weight, the layout of each tensor-parallel rank."""
        self._tied: dict[str, str] = {}
        """The last stage's copy of a tied embedding, and the embedding's name."""
        self._weights: dict[str, TensorInfo] = {}

    def read(self) -> None:
        self._catalogue.mesh = mesh_of(self._args, self._sizes.pp, self._sizes.tp)
        self._check_supported()
        self._join_weights()
        optimizer = LegacyOptimizer(self._source, self._folders, self._weights, self._layouts, self._tied)
        optimizer.read().add_to(self._catalogue)
        self._add_other_items()
        common = dict(self._first.common)
        if common.pop("rng_state", None) is not None:
            states = {folder.name: folder.common.get("rng_state") for folder in self._folders.values()}
            self._catalogue.values["rng_state"] = Flattener(self._source).value(plain(states))
        add_common(self._source, common, {OPTIMIZER: without_tensors(self._first.optimizer)})

    def _check_supported(self) -> None:
        version, tp = self._first.common.get("checkpoint_version", 0), self._sizes.tp
        has_old_qkv = any("query_key_value" in name for name in self._first.items)
        if has_old_qkv and tp > 1 and not (type(version) in (int, float) and version >= 2):
            what = "is from before checkpoint_version 2.0, which kept q, k and v in other orders"
        elif any(map(EXPERT.fullmatch, self._first.items)) and (
            size_in(self._args, "expert_tensor_parallel_size", tp) != tp
        ):
            what = "has experts with a tensor-parallel size of their own"
        else:
            return
        raise UnsupportedError(f"{self._source.url} {what}, and that is not read; {_WAY_OUT}")

    def _join_weights(self) -> None:
        shards = self._collect_shards()
        shapes = {name: self._whole_shape(name, own) for name, own in shards.items()}
        drifted = []
        for name, own in shards.items():
            rule = split_rule(name, shapes, self._args)
            hint = Hint(self._catalogue.mesh, (rule,) if rule else ())
            if rule:
                try:
                    layouts = list(hint.layouts(shapes[name]))
                except UsageError as error:
                    raise damaged(self._source.url, f"the shards of {name} do not fit: {error}") from None
            else:
                layouts = [whole_layout(shapes[name])] * len(own)
                if len(own) > 1 and len(set(map(self._sample, own))) > 1:
                    drifted.append(name)
            self._layouts[name] = layouts
            self._weights[name] = join_shards(own, without_repeats(layouts), hint)
        if unknown := [name for name in drifted if not is_replicated(name)]:
            raise UnsupportedError(
                f"in {self._source.url}, the tensor-parallel ranks have different parts of "
                f"{list_some(unknown, 3)}, and the format does not record how they join; {_WAY_OUT}"
            )
        if drifted:
            self._catalogue.notices.append(
                f"the tensor-parallel ranks' copies of {list_some(drifted)} differ; rank 0's are taken"
            )

    def _sample(self, tensor: TensorInfo) -> Sample:
        return take_sample(self._source, tensor)

    def _collect_shards(self) -> dict[str, list[TensorInfo]]:
        """Each weight's shards by tensor-parallel rank. Of several copies of one, the first counts."""
        found: defaultdict[str, dict[int, TensorInfo]] = defaultdict(dict)
        for place, folder in self._folders.items():
            for name, item in folder.items.items():
                if isinstance(item, FileTensor) and not name.endswith(EXTRA_STATE):
                    shard = as_tensor(item, name)
                    self._check_copy(name, found[name].setdefault(place.tp, shard), shard)
        if partial := [name for name, own in found.items() if len(own) < self._sizes.tp]:
            raise damaged(self._source.url, f"only some tensor-parallel ranks have {list_some(partial, 3)}")
        shards = {name: list(own.values()) for name, own in found.items()}

        embedding = next((name for name in shards if name.endswith("word_embeddings.weight")), None)
        head = _OLD_HEAD if _OLD_HEAD in shards else HEAD
        may_be_tied = head == _OLD_HEAD or not self._args.get("untie_embeddings_and_output_weights")
        if embedding and head in shards and may_be_tied:
            if list(map(self._sample, shards[head])) == list(map(self._sample, shards[embedding])):
                self._tied[head] = embedding
                del shards[head]
                self._catalogue.left_behind[head] = "it is the last stage's copy of the tied embedding"
            elif "untie_embeddings_and_output_weights" in self._args:
                self._catalogue.notices.append(
                    f"{head} is tied to the embedding, but differs, so both are kept"
                )
        return shards

    def _check_copy(self, name: str, first: TensorInfo, other: TensorInfo) -> None:
        """Two stages or expert-parallel ranks that use one name must mean the same tensor."""
        if other is first or self._sample(other) == self._sample(first):
            return
        if not is_replicated(name):
            raise UnsupportedError(
                f"in {self._source.url}, several stages or expert-parallel ranks have a {name} of their own, "
                f"and the format does not record how to number them; {_WAY_OUT}"
            )
        self._catalogue.left_behind[f"other ranks' {name}"] = (
            "it differs from the first rank's, which is taken"
        )

    def _whole_shape(self, name: str, shards: list[TensorInfo]) -> Shape:
        if len({(shard.dtype, shard.shape) for shard in shards}) > 1:
            raise damaged(self._source.url, f"the ranks' shards of {name} differ in shape or dtype")
        shape, dim = list(shards[0].shape), split_dim(name)
        if dim is not None and dim < len(shape):
            shape[dim] *= len(shards)
        return as_shape(shape)

    def _add_other_items(self) -> None:
        """Enter what the state dicts have besides weights."""
        extra_state: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for folder in self._folders.values():
            for name, item in folder.items.items():
                if name.endswith(EXTRA_STATE):
                    extra_state[name][folder.name] = item
                elif item is not None and not isinstance(item, FileTensor):
                    self._catalogue.values.setdefault(join_name(MODEL, name), as_value(plain(item)))
        add_extra_state(self._source, extra_state)
