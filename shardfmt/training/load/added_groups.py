"""Parameter groups that an object adds to its optimizer as it loads, as in progressive unfreezing."""

import dataclasses
from typing import Any

from shardfmt.format.optimizers import GROUPS
from shardfmt.format.param_groups import PerGroup
from shardfmt.training.load.optimizer_forms import is_torch_groups
from shardfmt.training.state.optimizer_protocol import group_sizes
from shardfmt.training.state.optimizers import OptimizerView, Parameter, ParameterGroup
from shardfmt.training.state.weights import StateWeights


def has_added_positions(view: OptimizerView, saved: Any) -> bool:
    """Whether groups in torch's form begin as the live ones do, and then go on."""
    if not is_torch_groups(saved) or len(saved) <= len(view.groups):
        return False
    by_position = all(isinstance(member, int) for group in saved for member in group["params"])
    return by_position and group_sizes(saved[: len(view.groups)]) == group_sizes(view.state_dict[GROUPS])


def with_added_groups(view: OptimizerView, saved: Any, weights: StateWeights) -> OptimizerView:
    """The view with the further groups that were saved by name, if it has the earlier ones as saved."""
    if not isinstance(saved, PerGroup) or view.by_position or len(saved.groups) <= len(view.groups):
        return view
    saved_names = [names for _, names in saved.groups]
    earlier = zip(saved_names, view.groups, strict=False)
    if any(set(names) != set(group.names) for names, group in earlier):
        return view

    groups, listed = list(view.groups), list(view.state_dict[GROUPS])
    index = sum(len(group["params"]) for group in listed)
    for names in saved_names[len(view.groups) :]:
        group = ParameterGroup({})
        for name in names:
            if (weight := weights.named(name)) is None:  # it belongs to another stage, or is gone
                return view
            shard = weights.shard_of(weight)
            group.parameters.append(Parameter(name, weight, shard, tensor=weight.tensor, index=index))
            index += 1
        if not names:
            return view
        groups.append(group)
        listed.append({"params": [parameter.index for parameter in group.parameters]})
    return dataclasses.replace(view, groups=groups, state_dict={**view.state_dict, GROUPS: listed})
