"""Sorts the flat keys of a `torch_dist` folder into weights, optimizer state and objects."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from shardfmt.format.catalogue import TensorInfo
from shardfmt.interop.megatron import buckets

OBJECT_KEY = re.compile(r"(.*)/(shard_[0-9._]+)")
OPTIMIZER_KEY = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.(.*)")
_MODEL_SPACE = re.compile(r"state\.(\w+)\.(.*)")
_BUCKET = re.compile(r"(.*\.distributed\..*)\.bucket_idx_([0-9]{1,7})\.(\w+)")
EXTRA_STATE = "._extra_state"


class SortedItems:
    """A folder's items, sorted by what they are."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self.weights: dict[str, TensorInfo] = {}
        self.model_space: defaultdict[str, dict[str, TensorInfo]] = defaultdict(dict)
        """State in its weight's form: by the kind of state, then by the weight's key."""
        self.buffers: defaultdict[str, dict[int, buckets.Bucket]] = defaultdict(dict)
        self.gathered: dict[str, Any] = {}
        """Objects that hold the buckets of a data-parallel group, by their keys in DCP."""
        self.optimizer_objects: dict[str, Any] = {}
        self.unknown_state: list[str] = []
        self.objects: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        """Such as the random states: by key, then by the rank or the layer that each belongs to."""
        self.others: dict[str, Any] = {}
        for key, item in items.items():
            if match := OBJECT_KEY.fullmatch(key):
                self._add_object(match[1], match[2], item)
            elif not isinstance(item, TensorInfo) or key.endswith(EXTRA_STATE):
                self.others[key] = item
            elif match := OPTIMIZER_KEY.fullmatch(key):
                self._add_state(key, match[1], item)
            else:
                self.weights[key] = item

    def _add_object(self, key: str, shard: str, item: Any) -> None:
        if type(item) is list and len(item) == 1:  # Megatron wraps each object in a list
            item = item[0]
        if not OPTIMIZER_KEY.fullmatch(key):
            self.objects[key][shard] = item
        elif key.endswith(".param_state"):
            self.gathered[f"{key}/{shard}"] = item
        else:
            self.optimizer_objects[key] = item

    def _add_state(self, key: str, rest: str, tensor: TensorInfo) -> None:
        if match := _MODEL_SPACE.fullmatch(rest):
            self.model_space[buckets.state_key(match[1])][match[2]] = tensor
        elif match := _BUCKET.fullmatch(key):
            self.buffers[match[1]].setdefault(int(match[2]), {})[buckets.state_key(match[3])] = tensor
        else:
            self.unknown_state.append(key)
