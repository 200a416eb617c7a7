"""What both formats save beside tensors: arguments, progress, the scheduler and the groups' settings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UnsupportedError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import GROUPS
from shardfmt.interop.megatron.names import ARGS, EXPERT, FORMAT, HEAD, size_in
from shardfmt.interop.reassembly.saved import as_list, encoded, plain, step_count
from shardfmt.interop.reassembly.state import (
    SCHEDULER,
    STEP,
    NamedGroup,
    NamedState,
    add_other_keys,
    add_progress,
    add_settings,
    as_value,
    group_settings,
)
from shardfmt.interop.torch_save.allow_list import Refused, records
from shardfmt.interop.torch_save.read import FileTensor
from shardfmt.layout import Axes
from shardfmt.layout.mesh import MAX_RANKS

CLASSES = records(
    [
        "argparse.Namespace",
        "types.SimpleNamespace",
        "signal.Signals",
        "megatron.core.enums.ModelType",
        "megatron.core.rerun_state_machine.RerunDiagnostic",
        "megatron.core.rerun_state_machine.RerunMode",
        "megatron.core.rerun_state_machine.RerunState",
        "megatron.core.transformer.enums.AttnBackend",
        "megatron.core.transformer.enums.CudaGraphScope",
        "megatron.model.enums.ModelType",
    ]
)

_FORMAT_KEYS = ("checkpoint_version", "content_metadata")
_OTHER_DECAY_RULES = ("apply_wd_to_qk_layernorm", "no_weight_decay_cond_type")


def arguments(common: Mapping[Any, Any]) -> dict[str, Any]:
    """The trainer's arguments, the only record of the model and the mesh. Empty if none were saved."""
    args = plain(common.get(ARGS))
    return args if type(args) is dict else {}


def mesh_of(args: Mapping[str, Any], pp: int, tp: int) -> Axes:
    dp = size_in(args, "data_parallel_size")
    if pp * dp * tp > MAX_RANKS:
        raise UnsupportedError(f"it was saved by more than {MAX_RANKS} ranks")
    return ("pp", pp), ("dp", dp), ("tp", tp)


def add_common(source: Source, common: Mapping[Any, Any], optimizer: Mapping[str, Any]) -> None:
    """Enter all but the model and the optimizer. `optimizer` has the latter's settings as they were saved."""
    catalogue, args, rest = source.catalogue, arguments(common), dict(common)
    if args:
        del rest[ARGS]
        add_settings(source, ARGS, args)
    add_progress(catalogue, rest.get("iteration"), args.get("consumed_train_samples"))
    if (scheduler := rest.pop("opt_param_scheduler", None)) is not None:
        catalogue.values[SCHEDULER] = as_value(plain(scheduler))
    add_settings(source, FORMAT, {**{key: rest.pop(key) for key in _FORMAT_KEYS if key in rest}, **optimizer})
    add_other_keys(source, rest, if_taken="common")


def add_extra_state(source: Source, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Enter the layers' `_extra_state`, which `saved` has by key and then by the layer or rank that wrote it.

    Transformer Engine keeps its FP8 scaling history there. Most layers have none.
    """
    kept: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    left_behind = source.catalogue.left_behind
    for key, shards in saved.items():
        for shard, item in shards.items():
            if isinstance(item, Refused):
                left_behind["Transformer Engine's _extra_state"] = item.reason
            elif item is None or (isinstance(item, FileTensor | TensorInfo) and 0 in item.shape):
                left_behind["the layers' _extra_state"] = "it is empty, as always without FP8"
            else:
                kept[key][shard] = item
    if kept:
        add_other_keys(source, {"extra_state": dict(kept)}, if_taken="objects")


def found_under(key: str, node: Any) -> Iterator[Any]:
    """Whatever lies under `key`, at any depth. Each wrapper of an optimizer adds a level of its own."""
    if isinstance(node, dict):
        for name, item in node.items():
            if name == key:
                yield item
            else:
                yield from found_under(key, item)
    elif isinstance(node, list):
        for item in node:
            yield from found_under(key, item)


def add_steps(source: Source, named: NamedState, saved: Any) -> None:
    """Give each parameter the step count, which Megatron keeps once, in one of several places in `saved`."""
    counts = [step_count(source, step) for key in (STEP, "common_step") for step in found_under(key, saved)]
    steps = {count for count in counts if type(count) is int}
    if len(steps) > 1:
        raise UnsupportedError(
            f"its parts have taken different numbers of steps, {min(steps)} to {max(steps)}"
        )
    for step in steps:
        for entry in named.state.values():
            entry.setdefault(STEP, step)


def add_groups(source: Source, named: NamedState, saved: Any, args: Mapping[str, Any]) -> None:
    """Give each parameter its group's settings. Megatron saves the groups without their members."""
    distinct = {}
    for groups in found_under(GROUPS, saved):
        for group in as_list(groups, repr(GROUPS)):
            settings = group_settings(source, group)
            settings.pop(STEP, None)
            distinct[encoded(settings)] = settings
    groups = list(distinct.values()) or [{}]
    if len(groups) == 1:
        named.groups = [NamedGroup(0, groups[0], list(named.state))]
        return

    homes = {name: _default_group(name, len(named.weights[name].shape), groups) for name in named.state}
    if None not in homes.values() and not any(args.get(key) for key in _OTHER_DECAY_RULES):
        for position, settings in enumerate(groups):
            if names := [name for name, home in homes.items() if home == position]:
                named.groups.append(NamedGroup(position, settings, names))
        source.catalogue.notices.append(
            "Megatron does not record which parameters a group has, so its default rule is applied: biases "
            "and other tensors of one dimension have no weight decay"
        )
        return
    shared = {
        key: item
        for key, item in groups[0].items()
        if all(key in group and encoded(group[key]) == encoded(item) for group in groups)
    }
    named.groups = [NamedGroup(0, shared, list(named.state))]
    source.catalogue.notices.append(
        "Megatron does not record which parameters a group has, and its default rule does not give these "
        f"groups. So only the settings that all share are loaded; the groups are in the value {FORMAT}"
    )


def _default_group(name: str, ndim: int, groups: Sequence[dict[str, Any]]) -> int | None:
    """The one group into which Megatron puts a parameter by default, if there is one."""
    wanted: dict[str, object] = {"wd_mult": 0.0 if ndim == 1 or name.endswith(".bias") else 1.0}
    kinds = {
        "is_expert_parallel": EXPERT.fullmatch(name) is not None,
        "is_decoupled_lr": name == HEAD or name.endswith("word_embeddings.weight"),
    }
    for flag, applies in kinds.items():
        if any(group.get(flag) for group in groups):
            wanted[flag] = applies
    fitting = [
        position
        for position, group in enumerate(groups)
        if all(group.get(key) == item for key, item in wanted.items())
    ]
    return fitting[0] if len(fitting) == 1 else None
