"""What a checkpoint holds of one optimizer, by the saved names of its parameters."""

from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any

from shardfmt.format.catalogue import Blob, PerRankValue
from shardfmt.format.groups import PerGroup
from shardfmt.format.names import escape
from shardfmt.format.optimizers import EXTRA, GROUPS, LOCAL_STATE, STATE
from shardfmt.layout.mesh import describe_axes
from shardfmt.training import local_state
from shardfmt.training.modules import bare_name
from shardfmt.training.optimizers import MASTER_IN_STATE, OptimizerView, settings_of
from shardfmt.training.per_rank import Position, own_item
from shardfmt.training.wants import ABSENT, Wants


class SavedOptimizer:
    def __init__(self, wants: Wants, name: str, view: OptimizerView, position: Position) -> None:
        self._wants, self._saved, self._name, self._view = wants, wants.saved, name, view
        self._positions: dict[str, int] = {}
        self._prefixes = self._find_prefixes()
        self.master_in_state = self._read_marker(f"{name}/{MASTER_IN_STATE}")
        """Whether `master` was a key of the optimizer's own state."""
        self.settings = self._read_settings()
        """By parameter, unless they are missing or filtered out."""
        self.parameters: Container[str] = self._prefixes if self.settings is None else self.settings
        self._ranks_local: list[Blob] = []
        self._own_local = self._read_local_state(position)

    def prefix(self, parameter: str) -> str:
        """The name that a parameter's state lies below, after any renaming."""
        key = str(self._positions.get(parameter, parameter))
        return self._prefixes.get(key) or f"{self._name}/{STATE}/{key}"

    def _find_prefixes(self) -> dict[str, str]:
        root, prefixes = f"{self._name}/{STATE}/", {}
        old_root = self._saved.stored.get(f"{self._name}/{GROUPS}", "").removesuffix(GROUPS)
        for name, stored in self._saved.stored.items():
            if name.startswith(root):
                renamed = name != stored
                below = (
                    stored.removeprefix(old_root).partition(f"{STATE}/")[2] if renamed else name[len(root) :]
                )
                prefixes[below.rpartition("/")[0]] = name.rpartition("/")[0]
        return prefixes

    def _read_marker(self, name: str) -> bool:
        if marked := name in self._saved.stored:
            self._saved.use(name)
        return marked

    def _read_settings(self) -> dict[str, Any] | None:
        name = f"{self._name}/{GROUPS}"
        saved = self._wants.whole(name)
        if saved is ABSENT:
            if not any(self._saved.leaves(name)) and self._wants.selected(name):
                self._wants.missing(name)
            return None
        if _is_torch_form(saved):
            self.master_in_state = True  # that form holds nothing but the optimizer's own state
            saved = PerGroup([(settings_of(g), self._members(saved, index)) for index, g in enumerate(saved)])
        if not isinstance(saved, PerGroup) or not all(_is_settings(value) for value, _ in saved.groups):
            self._wants.problem(name, "the state has an optimizer here, but the checkpoint does not")
            return None
        return saved.by_parameter()

    def _members(self, groups: list[dict[str, Any]], index: int) -> list[str]:
        """The names of a group's parameters in torch's own form, which may give only their positions."""
        members, given = groups[index]["params"], groups[index].get("param_names") or ()
        if not all(isinstance(member, int) for member in members):
            return [escape(str(member)) for member in members]
        sizes = [len(group["params"]) for group in groups]
        if len(given) == len(members):
            names = [self._as_named_now(str(name)) for name in given]
        elif sizes == [len(group.parameters) for group in self._view.groups]:
            names = self._view.groups[index].names
        else:
            self._wants.problem(self._name, "saved by position, with groups of other sizes than it has now")
            return []
        self._positions.update(zip(names, members, strict=True))
        return names

    def _as_named_now(self, given: str) -> str:
        """`named_parameters()` keeps the prefixes of wrappers, where a saved model often does not."""
        return escape(given if escape(given) in self._current else bare_name(given))

    @cached_property
    def _current(self) -> set[str]:
        return {parameter.name for parameter in self._view.parameters}

    def read_extra(self) -> Any:
        """What `OptimizerView.extra` gave, or ABSENT."""
        name = f"{self._name}/{EXTRA}"
        extra = self._wants.whole(name)
        if extra is not ABSENT and not _is_extra(extra):
            raise self._wants.malformed(name)
        return extra

    def _read_local_state(self, position: Position) -> Mapping[str, Any]:
        name = f"{self._name}/{LOCAL_STATE}"
        saved = self._saved.value(name)
        if not isinstance(saved, PerRankValue) or not self._wants.selected(name):
            return {}
        self._saved.use(name)
        needed, item = own_item(saved, name, None, position)
        if needed is None:
            self._ranks_local = [each[0] for each in saved.items if each]
        else:
            self.refuse_reshard(name, f"on ({describe_axes(saved.axes)}), not on ({describe_axes(needed)})")
        return {} if item is None else self._decode_local(item)

    def _decode_local(self, item: Blob) -> Mapping[str, Any]:
        name = f"{self._name}/{LOCAL_STATE}"
        local = self._wants.source.decode(item, name)
        if not isinstance(local, dict) or not all(
            each is None or local_state.is_packed(each) for each in local.values()
        ):
            raise self._wants.malformed(name)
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
        self._wants.problem(
            name,
            f"this state is not one value per element of its parameter, so it loads only {where}. Resume on "
            "the mesh that saved it, or leave the optimizer out",
        )


def _is_torch_form(groups: object) -> bool:
    return isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and isinstance(group.get("param_names"), list | tuple | None)
        for group in groups
    )


def _is_settings(settings: object) -> bool:
    return isinstance(settings, dict) and "params" not in settings


def _is_extra(extra: object) -> bool:
    if not isinstance(extra, dict) or not all(isinstance(part, dict) for part in extra.values()):
        return False
    return not {STATE, GROUPS} & extra.get("state_dict", {}).keys()
