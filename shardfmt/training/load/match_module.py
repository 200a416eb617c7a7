"""Matches a module with a checkpoint: in place, or through its own load hooks where it has any."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

import torch

from shardfmt.errors import MismatchError, list_some
from shardfmt.format.names import escape, unescape
from shardfmt.format.optimizers import MODEL_KEYS
from shardfmt.layout.layout import whole_layout
from shardfmt.torch_compat import EXTRA_STATE, bare_name
from shardfmt.training.load.dict_metadata import restore_metadata, use_saved_metadata
from shardfmt.training.load.findings import missing_problem, unused_problem
from shardfmt.training.load.homes import CPU
from shardfmt.training.load.new_objects import SavedObjects, constant
from shardfmt.training.load.own_copies import with_own_copies
from shardfmt.training.load.plan import Build, LoadPlan
from shardfmt.training.state.local_shard import LocalShard, unwrapped
from shardfmt.training.state.modules import ModuleState
from shardfmt.training.state.nodes import LazyNode, ModuleNode, Node
from shardfmt.training.state.tree import StateTree

MatchNode = Callable[[Node, str, bool], Build | None]
"""Matches a node with a name. The flag says whether the module can take a new object in its place."""
ReadNew = Callable[[str, torch.device], Build | None]
"""Makes new objects from all that was saved under a name."""

_PARTLY_LOADED = "Its load hooks had to run before this could be known, so the state is partly loaded"


def find_saved_keys(plan: LoadPlan, tree: StateTree, node: ModuleNode, name: str) -> None:
    """Bring a module's saved names into the form that ours have, if they are not in it.

    A torch file keeps the prefixes of wrappers, and torchtitan has the weights at the top level.
    """
    saved = plan.saved
    if all(full in saved.stored for _, nodes in node.parts for full, _ in nodes.values()):
        return
    own = {full: key for _, nodes in node.parts for key, (full, _) in nodes.items()}
    if name in MODEL_KEYS and not saved.has(name):
        loose = [
            each for each in saved.stored if "/" not in each and each not in tree.nodes and saved.tensor(each)
        ]
        if any(f"{name}/{escape(bare_name(unescape(each)))}" in own for each in loose):
            _move(plan, {each: f"{name}/{each}" for each in loose})

    parts = saved.children(name)
    name_of_key = {escape(key): full for full, key in own.items()}
    # Where every key has it, "module." is a wrapper's, unless the live model has a child of that name.
    strips_module = not any(full.startswith(f"{name}/module.") for full in own)
    moves = {}
    for part in parts:
        old = f"{name}/{part}"
        bare = escape(bare_name(unescape(part)))
        new = name_of_key.get(part, f"{name}/{bare}")
        is_wrapped = part in name_of_key or strips_module or new in own
        if old not in own and new != old and is_wrapped and not saved.has(new):
            moves[old] = new
    if any(new in own for new in moves.values()):
        _move(plan, moves)


def _move(plan: LoadPlan, moves: dict[str, str]) -> None:
    saved = plan.saved
    saved.renamed.update({saved.stored_name(old): new for old, new in moves.items()})
    saved.move_all(moves)


class ModuleMatcher:
    """Plans the load of one module, or of one of several stages.

    Where a submodule has load code of its own, that code gets the saved items as they are, and decides which
    are missing or unexpected. All else is checked before anything changes, and filled in place.
    """

    def __init__(
        self, objects: SavedObjects, state: ModuleState, name: str, match: MatchNode, read_new: ReadNew
    ) -> None:
        self._objects, self._plan, self._saved = objects, objects.plan, objects.saved
        self._state, self._name, self._match, self._read_new = state, name, match, read_new
        self._builds: dict[str, Build] = {}  # by key: what takes the place of the live item
        self._absent: dict[str, Any] = {}  # by key: the live items that the checkpoint lacks
        self._copies: dict[int, tuple[LocalShard, Any]] = {}  # by the id of the live tensor
        self._is_chosen = False
        self._adopted: list[str] = []
        self.candidates: list[str] = []
        """Saved names that the module lacks, and that its hooks get unless they are another stage's."""

    def match(self, nodes: dict[str, tuple[str, Node]], all_names: Container[str]) -> None:
        """`all_names` are those of this module and of the other stages on this rank."""
        plan = self._plan
        # If nothing was saved under this name, no hook could make the module's entries from it.
        has_hooks = self._state.has_hooks and self._saved.has(self._name)
        before = (len(self._saved.used), len(plan.loaded_from), len(plan.loads))
        for key, (name, node) in nodes.items():
            if has_hooks and self._state.is_hooked(self._state.name_of(key)) and self._saved.wanted(name):
                build = self._match_hooked(key, name, node)
            elif type(node) is LocalShard and node.tied_to is None and name in self._saved.stored:
                build = self._match_stored(key, name, node)
            else:
                build = self._match(node, name, key.endswith(EXTRA_STATE))
            if build is not None:
                self._builds[key] = build
        self._is_chosen = before != (len(self._saved.used), len(plan.loaded_from), len(plan.loads))
        if has_hooks:
            self._find_candidates(all_names)
            self._share_tied_copies()
            plan.expects_late_findings |= bool(self.candidates or self._absent)
        if self._builds or self._state.needs_loading:
            plan.actions.append(self._load)

    def _match_stored(self, key: str, name: str, shard: LocalShard) -> Build | None:
        """The usual case, which a large model has many thousands of."""
        if key.endswith(EXTRA_STATE):
            return self._match(shard, name, True)
        if self._plan.selected(name):
            self._plan.tensor((name,), shard)
        return None

    def _match_hooked(self, key: str, name: str, node: Node) -> Build | None:
        shard = node.shard if isinstance(node, LazyNode) else node
        tied_to = shard.tied_to if isinstance(shard, LocalShard) else None
        names = [each for each in (name, tied_to) if each is not None and self._saved.has(each)]
        if not names and name not in self._saved.omitted:
            self._absent[key] = shard.original if isinstance(shard, LocalShard) else None
            return None
        is_intercepted = self._state.is_intercepted(self._state.name_of(key))
        if not names or not is_intercepted or not isinstance(node, LocalShard) or key.endswith(EXTRA_STATE):
            return self._match(node, name, key.endswith(EXTRA_STATE))

        tensor = self._saved.tensor(names[0])
        fits = tensor is not None and (
            tensor.shape == node.layout.unsharded_shape or self._plan.may_resize(name, tensor.shape, node)
        )
        if not fits and not node.split:  # a hook may size, transpose or convert it
            if tensor is not None:
                adopt_shape(node, tensor.shape)
                self._plan.loaded_from[id(node.original)] = tensor
            return self._read_new(names[0], node.tensor.device)
        return constant(self._fill_copy(names, node))

    def _fill_copy(self, names: list[str], shard: LocalShard) -> Any:
        """The live tensor must stay as it is until the hooks have seen the saved one, so a copy is filled."""
        if id(shard.original) not in self._copies:
            copy = shard.original.detach().clone()
            self._copies[id(shard.original)] = dataclasses.replace(shard, tensor=unwrapped(copy)), copy
        filled, copy = self._copies[id(shard.original)]
        self._plan.tensor(names, filled)
        return copy

    def _share_tied_copies(self) -> None:
        """A tied tensor is absent only if none of its names was saved."""
        for key, live in list(self._absent.items()):
            if id(live) in self._copies:
                self._builds[key] = constant(self._copies[id(live)][1])
            if id(live) in self._plan.loaded_from:
                del self._absent[key]

    def _find_candidates(self, all_names: Container[str]) -> None:
        if self._plan.options.allow_unused and not self._state.takes_strict:
            return  # its `load_state_dict` could not be told to ignore them
        for part in self._saved.children(self._name):
            name = f"{self._name}/{part}"
            if name not in all_names and self._state.is_hooked(unescape(part)) and self._saved.wanted(name):
                self.candidates.append(name)

    def adopt(self, is_taken: Callable[[str], bool]) -> None:
        """Add the candidates that no other rank or stage loads."""
        for name in self.candidates:
            if not is_taken(name) and (build := self._read_new(name, CPU)) is not None:
                key = self._state.key_of(unescape(name[len(self._name) + 1 :]))
                self._builds[key] = build
                self._adopted.append(key)

    def _full_names(self, keys: Any) -> list[str]:
        return [f"{self._name}/{escape(bare_name(self._state.name_of(key)))}" for key in keys]

    def _load(self) -> None:
        if not (self._is_chosen or self._builds or self._absent):
            return
        state_dict, late = self._state.state_dict, self._plan.late_findings
        live_extra = {key: item for key, item in state_dict.items() if key.endswith(EXTRA_STATE)}
        for key, build in self._builds.items():
            state_dict[key] = restore_metadata(build(), self._full_names([key])[0], self._saved)
        # With nothing to rename, a hook that expects a key gets the live tensor, which thus stays.
        keeps_absent = self._plan.options.allow_missing and not self._adopted
        for key in () if keeps_absent else self._absent:
            del state_dict[key]
        if self._state.has_hooks:
            names = dict(zip(state_dict, self._full_names(state_dict), strict=True))
            use_saved_metadata(state_dict, self._name, names, self._saved)
        is_certain = not self._adopted and (keeps_absent or not self._absent)
        try:
            extra = {key: state_dict[key] for key in live_extra if key in state_dict}
            with with_own_copies(
                extra, live_extra, self._plan.weights, self._state.module, self._name
            ) as given:
                state_dict.update(given)
                result = self._state.load(strict=is_certain)
        except (RuntimeError, KeyError) as error:
            lacking = (
                f" The checkpoint lacks {list_some(self._full_names(self._absent))}." if self._absent else ""
            )
            raise MismatchError(
                f"{self._name}: {type(error).__name__}: {error}{lacking} {_PARTLY_LOADED}"
            ) from error

        missing = self._full_names(getattr(result, "missing_keys", ())) if not is_certain else []
        unexpected = self._full_names(getattr(result, "unexpected_keys", ())) if not is_certain else []
        self._check_late(missing, unexpected)
        late.missing += missing if self._adopted else self._full_names(self._absent)
        late.unused += unexpected
        if taken := [name for name in self._full_names(self._adopted) if name not in unexpected]:
            late.notices.append(f"{self._name}: its load hooks took {list_some(taken)}")

    def _check_late(self, missing: list[str], unexpected: list[str]) -> None:
        problems = []
        if missing and not self._plan.options.allow_missing:
            problems.append(missing_problem(missing))
        if unexpected and not self._plan.options.allow_unused:
            problems.append(unused_problem(unexpected))
        if problems:
            raise MismatchError(f"{self._name}: {'. And '.join(problems)}. {_PARTLY_LOADED}")


def adopt_shape(shard: LocalShard, shape: tuple[int, ...]) -> None:
    """Describe a tensor that the load will size as it will be then, so that its optimizer state fits."""
    shard.layout = whole_layout(shape)
    shard.tensor = torch.empty((), dtype=shard.tensor.dtype, device=shard.tensor.device).expand(shape)
