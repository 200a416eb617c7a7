"""`load`: open the checkpoint, match it with the state on all ranks, read the tensors, hand the rest over."""

from __future__ import annotations

import logging
import typing
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from shardfmt.distributed.messages import Round
from shardfmt.distributed.process_groups import Group, rank_context
from shardfmt.distributed.team import DEFAULT_TIMEOUT, Team
from shardfmt.engine.gc_pause import gc_paused
from shardfmt.engine.progress import Meter, ProgressCallback
from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, warn
from shardfmt.format.patterns import Filter
from shardfmt.format.renames import Rename, renamer
from shardfmt.format.state_notes import SavedNotes
from shardfmt.interop.models.views import view_for_load
from shardfmt.layout import Mesh
from shardfmt.storage import Location, open_store
from shardfmt.training.load import open as opening
from shardfmt.training.load.check import check_load
from shardfmt.training.load.findings import Findings, merge_findings
from shardfmt.training.load.findings import LoadReport as LoadReport
from shardfmt.training.load.match import StateMatcher
from shardfmt.training.load.names import SavedNameMap
from shardfmt.training.load.open import CheckpointId
from shardfmt.training.load.plan import LoadOptions, LoadPlan, MeshChange
from shardfmt.training.load.read_once import read_on_all_ranks
from shardfmt.training.session import wait_for_saves
from shardfmt.training.state.keys import key_part
from shardfmt.training.state.local_shard import choose_layouts
from shardfmt.training.state.per_rank import find_position
from shardfmt.training.state.tree import StateTree

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

logger = logging.getLogger(__name__)


class _OpeningQuestion(NamedTuple):
    layouts: dict[str, list[bool]]
    top_keys: list[str]
    seen: CheckpointId | None
    """What this rank found at its first look."""


class _OpeningAnswer(NamedTuple):
    checkpoint: CheckpointId
    layouts: dict[str, int]
    top_keys: list[str]
    """Those of all ranks' states."""
    seen_by_all: bool


_OPEN = Round("open", _OpeningQuestion, _OpeningAnswer)
_COUNT_NAMES = Round("count names", list[int], list[int])
_LATE_FINDINGS = Round("late findings", Findings, Findings)


@gc_paused()
def load(
    state: Mapping[str, Any],
    path: Location,
    *,
    group: Group = None,
    timeout: float = DEFAULT_TIMEOUT,
    mesh: Mesh | DeviceMesh | None = None,
    only: Filter | None = None,
    exclude: Filter | None = None,
    rename: Rename | None = None,
    cast: bool = False,
    allow_missing: bool = False,
    allow_unused: bool = False,
    common_rows: Filter | None = None,
    on_mesh_change: MeshChange = "error",
    read_once: bool | None = None,
    progress: ProgressCallback | None = None,
) -> LoadReport:
    """Load a checkpoint of any format, saved on any mesh, into `state`. Every rank calls it.

    Tensors are filled in place, objects get their `load_state_dict` called, and other values are replaced in
    the dict. A mismatch on any rank raises on all before anything changes, unless only an object's own load
    code can find it. Damage shows as it is read, and leaves tensors partly filled and all else as it was.

    Args:
        state: A dict of modules, optimizers, tensors and values, as for `save`.
        path: A folder, a file or a URI. A run folder stands for its latest step.
        group: The ranks that take part: a process group, `"self"` for this process alone, or by default all.
        timeout: The seconds to wait while no rank makes progress.
        mesh: The mesh that per-rank state is keyed by. By default, that of the state's layouts.
        only: Names to load: glob patterns, each of which also matches all below it, or a predicate.
        exclude: Names to leave as they are, in the same form.
        rename: New beginnings for saved names, or a function from saved names to the state's.
        cast: Convert tensors whose dtype differs.
        allow_missing: Keep the current value of what the checkpoint lacks.
        allow_unused: Ignore what the checkpoint has and the state does not.
        common_rows: Weights whose first dimension may have grown or shrunk, as for `only`. The rows that both
            sides have are loaded. New rows keep their values, and their optimizer state is zero.
        on_mesh_change: For per-rank state saved on another mesh: raise, `"keep"` the current state, or keep
            it and put `"all"` saved states in `PerRank.saved`.
        read_once: Have one rank read what several need, and pass it on. By default this is done on object
            stores, when it saves requests.
        progress: Called now and then with a `Progress`, from any thread.

    Returns:
        A `LoadReport` of all that was not simply loaded from its own name.

    Raises:
        NotFoundError: There is no checkpoint at `path`.
        MismatchError: The state does not fit the checkpoint. The message lists every mismatch.
        UsageError: An option or a part of the state cannot be used, or a cast would overflow.
        DamagedError: A file is missing, cut short or altered.
        TooNewError: The checkpoint needs a later release.
        RankError: Another rank failed or fell silent.

    Example:
        >>> _ = sf.save({"model": torch.nn.Linear(2, 3), "step": 7}, "step-7")
        >>> state = {"model": torch.nn.Linear(2, 3), "step": 0}
        >>> report = sf.load(state, "step-7")
        >>> state["step"], report.missing
        (7, [])
    """
    wait_for_saves(group)
    with Team(rank_context(group), "load", timeout) as team, ExitStack() as cleanup:
        meter = Meter(progress, team.heartbeat)
        if on_mesh_change not in get_args(MeshChange):
            raise UsageError(f"on_mesh_change is 'error', 'keep' or 'all', not {on_mesh_change!r}")
        with meter.phase("open"):
            tree = StateTree(state, loading=True)
            source, top_keys = _open(team, tree, path)
            source = _view_for_state(team, source, tree, top_keys, rename)
        with meter.phase("plan"):
            notes = SavedNotes(source.catalogue.extensions, team.rank, team.size)
            saved = SavedNameMap(source.catalogue, notes, only, exclude, rename)
            options = LoadOptions(cast, allow_missing, allow_unused, on_mesh_change, common_rows)
            plan = LoadPlan(source, saved, tree.weights, options)
            matcher = StateMatcher(tree, plan, find_position(mesh, tree.resolver.meshes, team.context), mesh)
            cleanup.callback(matcher.close)
            matcher.match_state()
            findings, skipped, rounds = check_load(team, plan, matcher, top_keys)
        nbytes = sum([each.shard.layout._numel * each.tensor.dtype.itemsize for each in plan.loads])
        with meter.phase("read", nbytes):
            read_on_all_ranks(team, source, plan.loads, meter, read_once)
        with meter.phase("apply"):
            if rounds.handover:
                team.barrier()
            for action in (*plan.copies, *plan.actions):
                action()
            if rounds.hooks:
                findings = merge_findings(
                    [findings, team.agree(_LATE_FINDINGS, plan.late_findings, merge_findings)]
                )
    for text in findings.warnings:
        warn(text)
    for text in findings.notices:
        logger.info("loading %s: %s", source.url, text)
    return findings.report(source.url, skipped, saved.renamed, source.bytes_read, meter.seconds)


def _open(team: Team, tree: StateTree, path: Location) -> tuple[Source, set[str]]:
    """The checkpoint that rank 0 sees, and the top-level keys of all ranks. It also settles the layouts."""
    store = open_store(path)
    source = opening.first_look(team, store)

    def decide(questions: list[_OpeningQuestion]) -> _OpeningAnswer:
        chosen = typing.cast(CheckpointId, questions[0].seen)  # rank 0 has one, or has raised
        return _OpeningAnswer(
            chosen,
            choose_layouts([question.layouts for question in questions]),
            sorted({key for question in questions for key in question.top_keys}),
            all(question.seen == chosen for question in questions),
        )

    seen = None if source is None else opening.identify(source, store)
    question = _OpeningQuestion(tree.resolver.layout_candidates(), list(map(key_part, tree.nodes)), seen)
    answer = team.agree(_OPEN, question, decide)
    tree.resolver.apply_layouts(answer.layouts)
    if source is None or not answer.seen_by_all:
        source = opening.follow(team, store, source, answer.checkpoint)
    return source, set(answer.top_keys)


def _view_for_state(
    team: Team, source: Source, tree: StateTree, top_keys: set[str], rename: Rename | None
) -> Source:
    """The checkpoint under the names that the state is likeliest to have. All ranks get the same."""
    new_name = renamer(rename) if rename else str
    if (former := source.catalogue.former) is not None:  # a program for release 1.0 uses the names of that
        old_keys = {new_name(name).partition("/")[0] for name in former.names()}
        new_keys = {new_name(name).partition("/")[0] for name in source.catalogue.names()}
        if len(top_keys & old_keys) > len(top_keys & new_keys):
            return source.view(former)

    def add_up(counts: list[int]) -> list[int]:
        return team.agree(_COUNT_NAMES, counts, lambda each: list(map(sum, zip(*each, strict=True))))

    return view_for_load(source, tree.weights.names_outside(tree.optimizer_names), new_name, add_up)
