"""`load`: check everything on all ranks, then read, then hand over."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from xxhash import xxh3_64_hexdigest

from shardfmt.engine.collector import collector_paused
from shardfmt.engine.groups import Group, take_seat
from shardfmt.engine.meter import Meter, ProgressCallback
from shardfmt.engine.source import Source
from shardfmt.engine.team import DEFAULT_TIMEOUT, Team
from shardfmt.errors import MismatchError, RankError, UsageError, itemize, some, warn
from shardfmt.format.names import escape
from shardfmt.format.patterns import Filter
from shardfmt.format.strict_json import Json
from shardfmt.layout import Mesh
from shardfmt.storage import Location, open_store
from shardfmt.training import opening
from shardfmt.training.background import wait_for_saves
from shardfmt.training.bind import Binder, MeshChange
from shardfmt.training.fill import fill_tensors
from shardfmt.training.held import settle
from shardfmt.training.per_rank import find_position
from shardfmt.training.read_once import Abandoned, Crew
from shardfmt.training.saved import Rename, Saved
from shardfmt.training.tree import StateTree
from shardfmt.training.wants import Fill, Wants

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SHARE_FROM = 1.25  # times the stored bytes: below this, passing blocks on costs more than it saves


@dataclass(frozen=True)
class LoadReport:
    """What a load did other than fill a tensor or value from its own name. The lists cover all ranks."""

    path: str
    skipped: list[str]
    """The checkpoint's top-level keys that the state leaves out."""
    filtered: list[str]
    """What `only` or `exclude` left as it was."""
    missing: list[str]
    """What the checkpoint lacks, and was left as it was."""
    unused: list[str]
    """What the state has no place for."""
    frozen: list[str]
    """Parameters that the save left out on purpose."""
    cast: list[str]
    renamed: dict[str, str]
    """From the saved name to the state's."""
    defaults: list[str]
    """Optimizer settings that keep their current value, and masters that were made from the weights."""
    kept: list[str]
    """Per-rank state that was not restored, because the mesh has changed."""
    bytes_read: int
    """By this rank."""
    seconds: dict[str, float]
    """By phase: open, plan, read, apply."""


@collector_paused()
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
    on_mesh_change: MeshChange = "error",
    read_once: bool | None = None,
    progress: ProgressCallback | None = None,
) -> LoadReport:
    """Fill the tensors of `state` in place and replace its other values, from any format and any mesh.

    Every rank calls it. A mismatch on any rank raises on all, before anything is changed. Damage shows only
    as it is read, and leaves tensors partly filled.

    Args:
        group, timeout, mesh, progress: As for `save`.
        only, exclude: Names to load or to leave alone: glob patterns, each of which also matches all below
            it, or a predicate.
        rename: New beginnings for saved names, or a function from saved names to the state's.
        cast: Convert tensors whose dtype differs.
        allow_missing: Leave alone what the checkpoint lacks.
        allow_unused: Ignore what the state has no place for.
        on_mesh_change: For per-rank state saved on another mesh: raise, `"keep"` the current state, or keep
            it and put `"all"` saved states in `PerRank.saved`.
        read_once: Have one rank read what several need, and pass it on. By default this is done on object
            stores, when it saves requests.
    """
    wait_for_saves(group)
    with Team(take_seat(group), "load", timeout) as team:
        meter = Meter(progress, team.beat)
        if on_mesh_change not in get_args(MeshChange):
            raise UsageError(f"on_mesh_change is 'error', 'keep' or 'all', not {on_mesh_change!r}")
        with meter.phase("open"):
            tree, source, session = _open(team, state, path)
        with meter.phase("plan"):
            saved = Saved(source.catalogue, only, exclude, rename)
            wants = Wants(source, saved, cast)
            binder = Binder(
                tree, wants, find_position(mesh, tree.describer.meshes, team.seat), on_mesh_change
            )
            wants.notes["rounds"] = _rounds_needed(wants, binder, read_once)
            notes = _check(team, tree, wants, binder, allow_missing, allow_unused)
            sharing = "sharing" in notes["rounds"] and _agree_on_sharing(team, source, wants.fills, read_once)
        with meter.phase("read", sum(f.held.layout._numel * f.tensor.dtype.itemsize for f in wants.fills)):
            _read(team, source, wants.fills, meter, session if sharing else None)
        with meter.phase("apply"):
            if "handover" in notes["rounds"]:
                team.agree(None, lambda _: None)
            for action in wants.actions:
                action()
    for text in notes["warnings"]:
        warn(text)
    lists = {
        key: notes[key]
        for key in ("skipped", "filtered", "missing", "unused", "frozen", "cast", "defaults", "kept")
    }
    renamed = {old: new for new, old in saved.stored.items() if old != new}
    return LoadReport(
        source.url, **lists, renamed=renamed, bytes_read=source.bytes_read, seconds=meter.seconds
    )


def _open(team: Team, state: Mapping[str, Any], path: Location) -> tuple[StateTree, Source, str]:
    tree, store = StateTree(state), open_store(path)
    source = opening.first_look(team, store)

    def decide(questions: list[Json]) -> Json:
        return source and opening.identify(source, store), settle(questions), os.urandom(8).hex()

    chosen, answer, session = team.agree(tree.describer.question(), decide)
    tree.describer.accept(answer)
    return tree, opening.follow(team, store, source, chosen), session


def _rounds_needed(wants: Wants, binder: Binder, read_once: bool | None) -> list[str]:
    """The two rounds that are played only if some rank needs them. Values wait until every rank has read."""
    may_share = wants.source.store.remote if read_once is None else read_once
    may_fail_alone = wants.source.catalogue.partial or bool(binder.wishes())
    return ["sharing"] * (may_share or may_fail_alone) + ["handover"] * bool(wants.actions)


def _check(
    team: Team, tree: StateTree, wants: Wants, binder: Binder, allow_missing: bool, allow_unused: bool
) -> dict[str, list[str]]:
    """All ranks' notes. Raises with every mismatch, if there is any."""
    saved = wants.saved
    # Nodes that share no folder have catalogues of their own.
    catalogue = xxh3_64_hexdigest("\0".join(saved.stored.values()).encode())
    claims = [catalogue, saved.mask(saved.used), saved.mask(binder.wishes()), list(map(escape, tree.nodes))]
    merged, keys, used, wished = team.exchange([wants.notes, *claims], _merge_claims)
    notes: defaultdict[str, list[str]] = defaultdict(list, merged)
    taken, known = saved.unmask(used), len(wants.notes["problems"])
    binder.grant(taken - saved.used)
    taken |= saved.unmask(wished)
    tops = {name: name.partition("/")[0] for name in saved.stored if saved.identity(name) not in taken}
    present = {name.partition("/")[0] for name in saved.stored}
    notes["skipped"] = sorted(present - set(keys))
    unused = [name for name, top in tops.items() if top in keys and saved.wanted(name)]
    problems = notes["problems"] + wants.notes["problems"][known:]
    if notes["missing"] and not allow_missing:
        problems.append(
            f"the checkpoint lacks {some(notes['missing'], 200)}; allow_missing=True leaves such as they are"
        )
    if unused and not allow_unused:
        problems.append(f"the state has no place for {some(unused, 200)}; allow_unused=True ignores such")
    if problems and notes["skipped"] and not present & set(keys):
        problems.append(f"the checkpoint's top-level keys are {some(notes['skipped'])}")
    if problems:
        raise MismatchError(itemize(f"the state does not fit {wants.source.url}, and is unchanged", problems))
    notes["unused"] += unused
    return notes


def _merge_claims(messages: list[Json]) -> list[Json]:
    notes: defaultdict[str, dict[str, None]] = defaultdict(dict)
    masks: defaultdict[tuple[str, int], int] = defaultdict(int)
    keys: set[str] = set()
    for own, catalogue, used, wished, tops in messages:
        for kind, names in own.items():
            notes[kind].update(dict.fromkeys(names))
        masks[catalogue, 0] |= int(used, 2)
        masks[catalogue, 1] |= int(wished, 2)
        keys.update(tops)
    common = [{kind: list(names) for kind, names in notes.items()}, sorted(keys)]
    return [
        [*common, *(f"{masks[catalogue, which]:0{len(used)}b}" for which in (0, 1))]
        for _, catalogue, used, _, _ in messages
    ]


def _agree_on_sharing(team: Team, source: Source, fills: Sequence[Fill], read_once: bool | None) -> bool:
    """Also the last point at which a mismatch that only some ranks see stops them all."""
    touched = 0.0
    if read_once is None and source.store.remote and team.size > 1:
        for _, tensor, held in fills:
            for copies in tensor.placement.plan(held.layout).copies.values():
                touched += sum(copy.span for copy in copies) * tensor.dtype.itemsize
    wanted = {fill.tensor.name: fill.tensor.nbytes for fill in fills} if touched else {}

    def decide(messages: list[Json]) -> bool:
        stored = sum({name: size for _, sizes in messages for name, size in sizes.items()}.values())
        pays = sum(touched for touched, _ in messages) > _SHARE_FROM * stored
        return team.size > 1 and not source.catalogue.partial and (pays if read_once is None else read_once)

    return bool(team.agree([touched, wanted], decide))


def _read(team: Team, source: Source, fills: Sequence[Fill], meter: Meter, session: str | None) -> None:
    crew = None if session is None else _assemble(team, source, meter, session)
    if crew is None:
        fill_tensors(fills, partial(source.read, meter=meter))
        return
    try:
        with suppress(Abandoned):
            fill_tensors(fills, crew.read)
            crew.finish()
    except Exception:
        with suppress(RankError):
            crew.fail()
        raise


def _assemble(team: Team, source: Source, meter: Meter, session: str) -> Crew | None:
    crew, failure = None, None
    try:
        crew = Crew(team, source, meter, session)
    except RuntimeError as error:
        failure = str(error).partition("\n")[0]
    if failure := team.agree(failure, lambda failures: next(filter(None, failures), None)):
        warn(f"the ranks cannot reach each other over gloo, so each reads for itself: {failure}")
        return None
    return crew
