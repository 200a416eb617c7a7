"""A `*_optim_states.pt` file: one rank's partitions of the masters and of the optimizer's state."""

from __future__ import annotations

from typing import Any, NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, UnsupportedError
from shardfmt.format.optimizers import MASTER
from shardfmt.format.strict_json import count, reading_file
from shardfmt.interop.reassembly.saved import as_dict, as_list, as_named, as_number, plain, step_count
from shardfmt.interop.reassembly.state import STEP, group_settings
from shardfmt.interop.torch_save.read import FileTensor
from shardfmt.layout.mesh import MAX_RANKS

# The partitions' geometry, which the reader works out from their sizes and from the model file.
_GEOMETRY_KEYS = ("group_paddings", "ds_version", "universal_checkpoint_info")


class FlatPartition(NamedTuple):
    """One rank's part of a flat tensor that holds several parameters."""

    path: str
    masters: FileTensor
    state: dict[str, Any]
    """What the optimizer keeps for it: tensors as long as the masters, and numbers such as `step`."""
    group: int
    """The parameter group that it belongs to. ZeRO-3 may cut one group into several flat tensors."""


class ZeroFile:
    """The partitions in a file, in the same form for ZeRO 1, 2 and 3 and for elastic checkpoints."""

    def __init__(self, source: Source, path: str, saved: object) -> None:
        """`saved` is the optimizer's state dict."""
        self.path, self.url, self._source = path, source.store.url(path), source
        with reading_file(self.url):
            self._take_keys(as_named(saved, "the optimizer's state"))

    def _take_keys(self, saved: dict[str, Any]) -> None:
        if "ds_zero_partition_groups" in saved:
            raise UnsupportedError(
                f"{self.url} has experts that are partitioned over groups of their own, which is not read; "
                "load the checkpoint in DeepSpeed, and save the whole model from there"
            )
        self.by_parameter = "fp32_flat_groups" in saved
        """Whether each parameter is partitioned by itself, as in ZeRO-3."""
        if self.by_parameter:
            masters, inner = saved.pop("fp32_flat_groups"), saved.pop("optimizer_state_dict", None)
        else:
            masters = saved.pop("single_partition_of_fp32_groups", None)
            inner = saved.pop("base_optimizer_state", None)
        masters = as_list(masters, "its masters")
        self.settings: list[dict[str, Any]] = []
        """Those of each parameter group. An elastic checkpoint has none."""
        states = self._states(inner, len(masters), saved.pop("base_optimizer_state_step", None))
        self.partitions = [
            FlatPartition(self.path, _flat_masters(flat), state, group)
            for flat, (group, state) in zip(masters, states, strict=True)
        ]

        counts = saved.pop("partition_count", None)
        if not isinstance(counts, list):
            counts = [counts] * len(masters)
        self.counts = [count(each, "'partition_count'", MAX_RANKS, least=1) for each in counts]
        """For each flat tensor, the number of ranks that share it."""
        if len(self.counts) != len(masters):
            raise DamagedError("'partition_count' does not have one item for each group")
        self.gaps = saved.pop("param_alignment_paddings", None)
        self.slice_mappings = saved.pop("param_slice_mappings", None)
        self.rest = {key: plain(item) for key, item in saved.items() if key not in _GEOMETRY_KEYS}
        """The loss scaler, the stage and the like."""

    def _states(self, inner: object, flats: int, shared_step: object) -> list[tuple[int, dict[str, Any]]]:
        """The parameter group and the state of each flat tensor."""
        if isinstance(inner, list):  # elastic
            states = [(group, self._entry(entry, shared_step)) for group, entry in enumerate(inner)]
        else:
            inner = as_dict(inner, "the inner optimizer's state")
            entries = as_dict(inner.get("state"), "'state'")
            states = []
            for position, group in enumerate(as_list(inner.get("param_groups"), "'param_groups'")):
                self.settings.append(group_settings(self._source, group))
                for member in as_list(group.get("params"), "a group's 'params'"):
                    entry = entries.get(count(member, "a parameter's number"), {})
                    states.append((position, self._entry(entry, group.get(STEP))))
        if len(states) != flats:
            raise DamagedError(f"it has {flats} flat tensors of masters, and state for {len(states)}")
        return states

    def _entry(self, saved: object, group_step: object) -> dict[str, Any]:
        entry = as_named(saved, "a parameter's state")
        if MASTER in entry:
            raise UnsupportedError(f"{self.url} has optimizer state named {MASTER!r} beside its own masters")
        # Fused optimizers count steps for each group, and torch's for each parameter.
        step = entry.get(STEP, group_step if entry else None)
        entry = {key: as_number(self._source, item) for key, item in entry.items() if key != STEP}
        if step is not None:
            entry[STEP] = step_count(self._source, step)
        return entry


def _flat_masters(saved: object) -> FileTensor:
    if not isinstance(saved, FileTensor) or len(saved.shape) != 1 or saved.strides:
        raise DamagedError("its masters are not flat tensors")
    return saved
