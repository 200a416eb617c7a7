"""What a checkpoint holds of one optimizer, by the saved names of its parameters."""

from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any

import torch

from shardfmt.format.catalogue import Blob, PerRankValue
from shardfmt.format.names import escape, unescape
from shardfmt.format.optimizers import EXTRA, GROUPS, LOCAL_STATE, MASTER_IN_STATE, STATE, split_state_name
from shardfmt.format.param_groups import PerGroup
from shardfmt.layout.mesh import describe_axes
from shardfmt.torch_compat import bare_name
from shardfmt.training.load.new_objects import ABSENT, SavedObjects
from shardfmt.training.load.optimizer_forms import is_torch_groups, to_nested
from shardfmt.training.state import unshardable
from shardfmt.training.state.keys import is_integer_text
from shardfmt.training.state.optimizer_protocol import has_own_load, has_own_state_dict
from shardfmt.training.state.optimizers import FROM_STATE_DICT, OptimizerView, settings_of
from shardfmt.training.state.per_rank import Position, own_item

_OWN_KEYS = {GROUPS, STATE, LOCAL_STATE, MASTER_IN_STATE}


class SavedOptimizer:
    """Reads an optimizer in any stored form: ours, torch's by position, and DCP's by name or flat."""

    def __init__(self, objects: SavedObjects, name: str, view: OptimizerView, position: Position) -> None:
        self._objects, self._plan, self._saved = objects, objects.plan, objects.saved
        self._name, self._view = name, view
        to_nested(objects, name)
        self.master_in_state = f"{name}/{MASTER_IN_STATE}" in self._saved.stored
        """Whether `master` was a key of the optimizer's own state."""
        if self.master_in_state:
            self._saved.use(f"{name}/{MASTER_IN_STATE}")
        self._keys: dict[str, str] = {}  # for torch's form: the key in `state` of each parameter
        self._is_torch_form = False
        groups = self._find_groups()
        self.groups = self._use_groups(groups)
        """The settings, unless they are missing or filtered out."""
        self._prefixes = self._find_prefixes(groups)
        self.parameters: Container[str] = self._prefixes if groups is None else groups.by_parameter()
        if self._is_torch_form:
            self._gather_extra()
        self._check_extra()
        self._ranks_local: list[Blob] = []
        self._own_local = self._read_local_state(position)

    def prefix(self, parameter: str) -> str:
        """The name that a parameter's state lies below, after any renaming."""
        key = self._keys.get(parameter, parameter)
        return self._prefixes.get(key) or f"{self._name}/{STATE}/{key}"

    def _find_groups(self) -> PerGroup | None:
        groups = self._objects.peek(f"{self._name}/{GROUPS}")
        if is_torch_groups(groups):
            self._is_torch_form = self.master_in_state = True  # it holds only the optimizer's own state
            return PerGroup(
                [(settings_of(group), self._members(groups, index)) for index, group in enumerate(groups)]
            )
        if not isinstance(groups, PerGroup) or not all(_is_settings(value) for value, _ in groups.groups):
            return None
        if self._view.by_position and self._has_selected_names:
            self._refuse_unnamed()
        return groups

    def _use_groups(self, groups: PerGroup | None) -> PerGroup | None:
        name = f"{self._name}/{GROUPS}"
        if not self._plan.selected(name):
            return None
        if name not in self._saved.stored:
            self._plan.missing(name)
        elif groups is not None:
            self._saved.use(name)
        elif self._objects.value(name) is not ABSENT:
            self._plan.problem(name, "the state has an optimizer here, but the checkpoint does not")
        return groups

    @cached_property
    def _has_selected_names(self) -> bool:
        return any(map(self._saved.wanted, self._saved.leaves(self._name)))

    def _refuse_unnamed(self) -> None:
        self._saved.use_all(self._name)
        self._plan.problem(
            self._name,
            "saved by parameter name, but a parameter has no name now; put its module in the same state",
        )

    def _members(self, groups: list[dict[str, Any]], index: int) -> list[str]:
        """The names of a group's parameters in torch's own form, which may give only their positions."""
        keys = list(dict.fromkeys(escape(str(member)) for member in groups[index]["params"]))
        given = groups[index].get("param_names") or ()
        sizes = [len(set(map(str, group["params"]))) for group in groups]
        if not all(isinstance(member, int) for member in groups[index]["params"]):
            if self._view.by_position and self._has_selected_names:
                self._refuse_unnamed()
            names = [self._as_named_now(unescape(key)) for key in keys]
        elif len(given) == len(keys) and not self._view.by_position:
            names = [self._as_named_now(str(name)) for name in given]
        elif sizes == [len(group.parameters) for group in self._view.groups]:
            names = self._view.groups[index].names
        else:
            if self._has_selected_names:
                self._plan.problem(
                    self._name, "saved by position, with groups of other sizes than it has now"
                )
            return []
        self._keys.update(zip(names, keys, strict=True))
        return names

    def _as_named_now(self, given: str) -> str:
        """`named_parameters()` keeps the prefixes of wrappers, where a saved model often does not."""
        return escape(given if escape(given) in self._present_names else bare_name(given))

    @cached_property
    def _present_names(self) -> set[str]:
        return {parameter.name for parameter in self._view.parameters}

    def _find_prefixes(self, groups: PerGroup | None) -> dict[str, str]:
        """By each parameter's key in the stored `state`, the name that its state has in this load."""
        known = (
            {self._keys.get(name, name) for name in groups.by_parameter()} if groups else self._present_names
        )
        root, prefixes = f"{self._name}/{STATE}", {}
        old_root = self._saved.stored.get(f"{self._name}/{GROUPS}", "").removesuffix(GROUPS)
        for name in self._saved.leaves(root):
            stored, rest = self._saved.stored[name], name[len(root) + 1 :]
            if stored in self._saved.renamed and stored.startswith(f"{old_root}{STATE}/"):
                rest = stored.removeprefix(f"{old_root}{STATE}/")
            parameter, path = split_state_name(rest, known)
            prefixes[parameter] = name.removesuffix(f"/{path}")
        return prefixes

    def _gather_extra(self) -> None:
        """Torch's form has an optimizer's further keys beside `state`, and its shared state within that."""
        root, moves = self._name, {}
        optimizer = self._view.optimizer
        is_our_extra = set(extra_keys(self._objects, root)) <= {STATE, "state_dict", FROM_STATE_DICT}
        own_keys = _OWN_KEYS | {EXTRA} if is_our_extra else _OWN_KEYS
        takes_more = not self._view.is_stock or has_own_state_dict(optimizer) or has_own_load(optimizer)
        for part in self._saved.children(root):
            if part not in own_keys and (takes_more or unescape(part) in self._view.state_dict):
                moves[f"{root}/{part}"] = f"{root}/{EXTRA}/state_dict/{part}"
        parameters = set(self._keys.values())
        for part in self._saved.children(f"{root}/{STATE}") if takes_more and parameters else ():
            if part not in parameters and not is_integer_text(part):
                moves[f"{root}/{STATE}/{part}"] = f"{root}/{EXTRA}/{STATE}/{part}"
        if moves and is_our_extra:  # an export has it in both places
            self._saved.replace(list(self._saved.leaves(f"{root}/{EXTRA}")), {})
        self._saved.move_all(moves)

    def _check_extra(self) -> None:
        name = f"{self._name}/{EXTRA}"
        if not self._saved.has(name) or not self._saved.wanted(name):
            return
        if (extra := self._objects.peek(name)) is ABSENT:
            extra = {}
            for part in self._saved.children(name):
                items = self._objects.peek(f"{name}/{part}")
                extra[part] = (
                    dict.fromkeys(self._saved.children(f"{name}/{part}")) if items is ABSENT else items
                )
        is_valid = isinstance(extra, dict) and all(isinstance(items, dict) for items in extra.values())
        if not is_valid or {STATE, GROUPS} & extra.get("state_dict", {}).keys():
            raise self._plan.malformed(name)

    def _read_local_state(self, position: Position) -> Mapping[str, Any]:
        name = f"{self._name}/{LOCAL_STATE}"
        saved = self._saved.value(name)
        if not isinstance(saved, PerRankValue) or not self._plan.selected(name):
            return {}
        self._saved.use(name)
        needed, item = own_item(saved, name, None, position)
        if needed is None:
            self._ranks_local = [each[0] for each in saved.items if each]
        else:
            self.refuse_reshard(name, f"on ({describe_axes(saved.axes)}), not on ({describe_axes(needed)})")
        if item is None:
            return {}
        devices = (each.stepped.tensor.device for each in self._view.parameters if each.stepped)
        own: Mapping[str, Any] = self._decode_local(item)
        return self._objects.with_tensor_forms(name, own, next(devices, torch.device("cpu")))  # type: ignore[no-any-return]

    def _decode_local(self, item: Blob) -> Mapping[str, Any]:
        name = f"{self._name}/{LOCAL_STATE}"
        local = self._plan.source.decode(item, name)
        if not isinstance(local, dict) or not all(
            each is None or unshardable.is_packed(each) for each in local.values()
        ):
            raise self._plan.malformed(name)
        return local

    @cached_property
    def _local_anywhere(self) -> set[str]:
        return {name for item in self._ranks_local for name, has in self._decode_local(item).items() if has}

    def local_state(self, parameter: str) -> Any:
        """What this rank saved for its shard of a parameter alone, or None."""
        if parameter not in self._own_local and parameter in self._local_anywhere:
            self.refuse_reshard(self.prefix(parameter), "on the ranks that saved it")
        return self._own_local.get(parameter)

    def refuse_reshard(self, name: str, where: str) -> None:
        self._plan.problem(
            name,
            f"this state is not one value per element of its parameter, so it loads only {where}. Resume on "
            "the mesh that saved it, or leave the optimizer out",
        )


def extra_keys(objects: SavedObjects, root: str) -> list[Any]:
    """The keys of the `extra` that was saved with an optimizer. One that is no dict has the key None."""
    name = f"{root}/{EXTRA}"
    if name not in objects.saved.stored:
        return objects.saved.children(name)
    extra = objects.peek(name)
    return list(extra) if isinstance(extra, dict) else [None]


def _is_settings(settings: object) -> bool:
    return isinstance(settings, dict) and "params" not in settings
