"""Universal checkpoints, which DeepSpeed's converter writes: a folder of whole tensors for each parameter."""

from __future__ import annotations

import math
from typing import Any

from shardfmt.engine.threads import run_all
from shardfmt.errors import UnsupportedError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import GROUPS, MASTER, STATE
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.interop.deepspeed.files import read_file
from shardfmt.interop.deepspeed.model_file import Shapes
from shardfmt.interop.deepspeed.partitions import reshaped
from shardfmt.interop.deepspeed.tag import Tag
from shardfmt.interop.deepspeed.weights import RankState, rounded_weight
from shardfmt.interop.reassembly.samples import can_round, take_sample
from shardfmt.interop.reassembly.saved import as_dict, as_list, as_tensor, plain, step_count
from shardfmt.interop.reassembly.state import STEP, NamedGroup, NamedState, group_settings
from shardfmt.interop.torch_save.read import small_read_threads
from shardfmt.layout import Hint, Shape

FOLDER = "zero"
_COMMON = f"{FOLDER}/optimizer_state.pt"
_KEYS = {"fp32.pt": MASTER, "exp_avg.pt": "exp_avg", "exp_avg_sq.pt": "exp_avg_sq", "step.pt": STEP}
# The converter copies these from rank 0's file. They describe partitions that no longer exist.
_STALE_KEYS = {
    "fp32_flat_groups",
    "optimizer_state_dict",
    "partition_count",
    "group_paddings",
    "param_alignment_paddings",
    "ds_version",
    "universal_checkpoint_info",
    GROUPS,
}


class UniversalState(NamedState):
    """The masters, state and groups in the folder `zero/`. It has no weights."""

    def __init__(self, tag: Tag) -> None:
        super().__init__()
        self._tag, self._source = tag, tag.source
        if tag.first.expert_counts:
            raise UnsupportedError(
                f"{tag.url} is the universal form of a model with experts, from which DeepSpeed's converter "
                "drops most experts; open the checkpoint that it was made from"
            )
        listing = self._source.store.list(FOLDER)
        if _COMMON.removeprefix(f"{FOLDER}/") not in listing.files:
            raise tag.files.incomplete([_COMMON])
        self._folders = set(listing.folders)  # only names that the folder lists are used as paths
        shapes = trained_shapes(tag)
        if missing := [name for name in shapes if name not in self._folders]:
            raise tag.files.incomplete(f"{FOLDER}/{name}/" for name in missing)
        entries = run_all(self._read_entry, shapes.items(), small_read_threads(self._source.store))
        self.state = dict(zip(shapes, entries, strict=True))

        saved = read_file(self._source, _COMMON)
        with reading_file(self._source.store.url(_COMMON)):
            common = as_dict(saved, "what it holds")
            self._add_groups(common)
        self._check_steps()
        self.rest = {key: plain(item) for key, item in common.items() if key not in _STALE_KEYS}
        """The loss scaler, the stage and the like."""

    def _read_entry(self, parameter: tuple[str, Shape]) -> dict[str, Any]:
        name, shape = parameter
        folder = f"{FOLDER}/{name}"
        present = [file for file in _KEYS if file in self._source.store.list(folder).files]
        # A parameter that never had a gradient has a master alone.
        needed = ["fp32.pt"] if len(present) <= 1 else ["fp32.pt", "exp_avg.pt", "exp_avg_sq.pt"]
        if missing := [file for file in needed if file not in present]:
            raise self._tag.files.incomplete(f"{folder}/{file}" for file in missing)
        entry = {}
        for file in present:
            saved = read_file(self._source, f"{folder}/{file}")
            if _KEYS[file] == STEP:
                entry[STEP] = step_count(self._source, saved)
            else:
                entry[_KEYS[file]] = self._tensor(f"{folder}/{file}", saved, name, shape)
        if len({item.shape for item in entry.values() if isinstance(item, TensorInfo)}) > 1:
            raise damaged(self._source.store.url(folder), "its tensors have different shapes")
        return entry

    def _tensor(self, path: str, saved: object, name: str, shard_shape: Shape) -> TensorInfo:
        """A shaped tensor in a dict, or from ZeRO-3 without tp a bare flat one."""
        url = self._source.store.url(path)
        with reading_file(url):
            tensor = as_tensor(saved.get("param") if isinstance(saved, dict) else saved, "what it holds")
        tensor = tensor._replace(name=name, hint=Hint(self._tag.axes, ()))
        if self._tag.tp > 1 and isinstance(saved, dict):
            return tensor
        if isinstance(saved, dict) and tensor.shape[1:] == shard_shape[1:] and saved.get("vocab_tensor"):
            return tensor  # without the vocabulary's padding
        if math.prod(tensor.shape) != math.prod(shard_shape):
            raise damaged(url, f"it has the shape {tensor.shape}, and {name} has {shard_shape}")
        return tensor if tensor.shape == shard_shape else reshaped(tensor, shard_shape)

    def _add_groups(self, common: dict[Any, Any]) -> None:
        groups = as_list(common.get(GROUPS), repr(GROUPS))
        settings = [group_settings(self._source, group) for group in groups]
        # Each of a group's "params" is one flat tensor, and so one item of `param_shapes`.
        homes = [
            index for index, group in enumerate(groups) for _ in as_list(group.get("params"), "'params'")
        ]
        inner = as_dict(common.get("optimizer_state_dict") or {}, "the inner optimizer's state")
        flat_states = as_dict(inner.get(STATE) or {}, repr(STATE))
        for mp_rank in self._tag.stages(0):
            flats = self._tag.models[0, mp_rank].param_shapes
            if len(flats) != len(homes):
                raise UnsupportedError(
                    f"{self._tag.url} has the parameter groups of its first stage only, and the other stages "
                    "have other groups; open the checkpoint that it was made from"
                )
            for index, (home, shapes) in enumerate(zip(homes, flats, strict=True)):
                self.groups.append(NamedGroup(home, settings[home], list(shapes)))
                flat_state = as_dict(flat_states.get(index, {}), "a parameter's state")
                step = flat_state.get(STEP, settings[home].get(STEP))
                for name in shapes:
                    if step is not None and len(self.state[name]) > 1:
                        self.state[name].setdefault(STEP, step_count(self._source, step))

    def _check_steps(self) -> None:
        """An optimizer counts the steps of all parameters that have moments, or of none."""
        lacking = [name for name, entry in self.state.items() if len(entry) > 1 and STEP not in entry]
        if lacking and any(STEP in entry for entry in self.state.values()):
            raise self._tag.files.incomplete(f"{FOLDER}/{name}/step.pt" for name in lacking)

    def complete(self, joined: NamedState, rank: RankState) -> None:
        """Add the state and the trained weights to `joined`, which has what the model files hold."""
        catalogue = self._source.catalogue
        joined.state, joined.groups = self.state, self.groups
        for name, entry in self.state.items():
            weight, master = joined.weights.get(name), entry[MASTER]
            if weight is None or weight.shape != master.shape:
                dtype = rank.placeholders.pop(name, None) or (weight.dtype if weight else None)
                joined.weights[name] = rounded_weight(self._tag, master, dtype)
                continue
            self._check_master(name, master, weight)
            for key, item in entry.items():
                if isinstance(item, TensorInfo):
                    entry[key] = item._replace(hint=weight.hint)
        for name in sorted(self._folders - self.state.keys()):
            if name in joined.weights or name in joined.aliases:
                catalogue.left_behind[f"{FOLDER}/{name}/"] = "the model file has the same in its own dtype"
        if self._tag.first.pipeline:
            catalogue.notices.append(
                "DeepSpeed's converter keeps no layer files, so any buffers and frozen weights are missing. "
                "Of a tied module's parameters that are not themselves tied, it keeps one stage's"
            )

    def _check_master(self, name: str, master: TensorInfo, weight: TensorInfo) -> None:
        if not can_round(master.dtype, weight.dtype):
            return
        if not take_sample(self._source, master).rounds_to(take_sample(self._source, weight)):
            url = self._source.store.url(f"{FOLDER}/{name}/fp32.pt")
            raise damaged(url, "it is not the master of the weight that the model file has")


def trained_shapes(tag: Tag) -> Shapes:
    """The trained parameters of all stages, with the shapes of the first tensor-parallel rank's shards."""
    flats = [flat for mp_rank in tag.stages(0) for flat in tag.models[0, mp_rank].param_shapes]
    if not flats:
        raise damaged(tag.first.url, "it does not name the optimizer's parameters")
    return {name: shape for flat in flats for name, shape in flat.items()}
