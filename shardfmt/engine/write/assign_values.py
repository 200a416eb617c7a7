"""Decides which rank stores each value, and checks that ranks which share one agree on it."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardfmt.engine.write.assign_tensors import BlobTask, Files
from shardfmt.engine.write.local_plan import LocalPlan, ValueKind, ValueSpec, by_schema
from shardfmt.engine.write.ownership import refuse
from shardfmt.errors import UsageError, name_ranks
from shardfmt.format.catalogue import Blob, Catalogue, PerRankValue
from shardfmt.format.names import subtree_of
from shardfmt.layout import Axes
from shardfmt.layout.mesh import describe_axes, ravel, unravel

RANK_AXIS = "rank"  # what per-rank values vary over when no mesh is known

_IN_DATA_FILES = ("large", "per_rank", "attachment")  # the other kinds lie in the manifest

ValueOwner = tuple[int, int]
"""A rank that holds a value, and the value's index in its schema."""


class ValueSlot(NamedTuple):
    """One value to store. A per-rank value has one of these for each place on its axes."""

    name: str
    kind: ValueKind
    owners: list[ValueOwner]
    axes: Axes = ()
    place: int = 0


def common_mesh(local_plans: Sequence[LocalPlan]) -> Axes:
    """The mesh that all ranks name, if each has a place of its own on it. Otherwise no axes."""
    meshes = {local_plan.mesh for local_plan in local_plans}
    places = {local_plan.place for local_plan in local_plans}
    if len(meshes) == 1 and len(places) == len(local_plans):
        return meshes.pop()
    return ()


def find_slots(local_plans: Sequence[LocalPlan], mesh: Axes, branches: Container[str]) -> list[ValueSlot]:
    """The values of all ranks. Raises `MismatchError` if ranks have different kinds under one name.

    `branches` are the names that have others below them.
    """
    # An attached file may have the name of a value, so the key says which of the two it is.
    by_name: defaultdict[tuple[str, bool], dict[ValueSpec, list[ValueOwner]]] = defaultdict(dict)
    for schema, ranks in by_schema(enumerate(local_plans)):
        for index, value in enumerate(schema.values):
            if value.kind == "empty" and value.name in branches:
                continue  # this stage has nothing to put in a dict that others fill
            owners_by_spec = by_name[value.name, value.kind == "attachment"]
            owners_by_spec.setdefault(value, []).extend([(rank, index) for rank in ranks])
    slots, problems = [], []
    for (name, _), owners_by_spec in by_name.items():
        if len(owners_by_spec) > 1:
            problems.append(_difference(ValueSlot(name, "inline", []), owners_by_spec.values()))
            continue
        value, owners = owners_by_spec.popitem()
        if value.kind == "per_rank":
            slots += _per_rank_slots(value, sorted(owners), local_plans, mesh)
        else:
            slots.append(ValueSlot(name, value.kind, sorted(owners)))
    refuse(problems)
    return slots


def varying_axes(name: str, over: Sequence[str] | None, mesh: Axes, ranks: int) -> Axes:
    """The axes, with their sizes, over which a per-rank value varies. `over` names them, or None for all."""
    if over is None:
        return mesh or ((RANK_AXIS, ranks),)
    unknown = ", ".join(axis for axis in over if axis not in dict(mesh))
    if unknown and ranks > 1 and not mesh:
        raise UsageError(f"{name} varies over {unknown}, but no mesh is known; pass mesh=")
    if unknown and ranks > 1:
        raise UsageError(
            f"{name} varies over {unknown}, but the mesh ({describe_axes(mesh)}) has no such axis"
        )
    on_mesh = tuple([(axis, size) for axis, size in mesh if axis in over])
    return on_mesh or tuple([(axis, 1) for axis in over])  # one process needs no mesh


def _per_rank_slots(
    value: ValueSpec, owners: list[ValueOwner], local_plans: Sequence[LocalPlan], mesh: Axes
) -> list[ValueSlot]:
    """Group the ranks that hold a per-rank value by their place on the axes over which it varies."""
    axes = varying_axes(value.name, value.over, mesh, len(local_plans))
    places: defaultdict[int, list[ValueOwner]] = defaultdict(list)
    for rank, index in owners:
        coordinates = unravel(mesh, local_plans[rank].place) if mesh else {RANK_AXIS: rank}
        places[ravel(axes, coordinates)].append((rank, index))
    return [ValueSlot(value.name, "per_rank", sharers, axes, place) for place, sharers in places.items()]


def assign_blobs(
    slots: Sequence[ValueSlot], ranks: Container[int], files: Files, catalogue: Catalogue
) -> None:
    """Give each value that lies in a data file to the first of `ranks` that holds it, and list it."""
    per_rank_items: dict[str, list[tuple[Blob, int] | None]] = {}
    for name, kind, owners, axes, place in slots:
        if kind not in _IN_DATA_FILES:
            continue
        writer = next((owner for owner in owners if owner[0] in ranks), None)
        if writer is None:  # only other nodes hold it
            continue
        rank, index = writer
        subtree = "" if kind == "attachment" else subtree_of(name)
        file = files.room(rank, subtree, nbytes=0)
        file.blobs.append(BlobTask(index, place))
        if kind == "attachment":
            catalogue.attachments[name] = Blob(file.name)
        elif kind == "large":
            catalogue.values[name] = Blob(file.name)
        else:
            if name not in per_rank_items:
                per_rank_items[name] = [None] * math.prod(size for _, size in axes)
                catalogue.values[name] = PerRankValue(axes, per_rank_items[name])
            per_rank_items[name][place] = (Blob(file.name), rank)


def choose_senders(
    slots: Sequence[ValueSlot], digests: Sequence[Sequence[str]], lenient: bool = False
) -> tuple[Mapping[int, list[int]], list[str]]:
    """Compare this save's values by their digests, and choose who sends those that lie in the manifest.

    Returns, by rank, the values that it must send to rank 0; and the names of those that differ between
    ranks. Unless the save is `lenient`, such a value is refused.
    """
    senders, problems, differing = defaultdict(list), [], []
    for slot in slots:
        versions: defaultdict[str, list[ValueOwner]] = defaultdict(list)
        for rank, index in slot.owners:
            versions[digests[rank][index]].append((rank, index))
        if len(versions) == 1 or slot.kind == "merged":  # rank 0 merges all versions of such a value
            chosen = [owners[0] for owners in versions.values()]
        elif lenient and slot.kind in ("inline", "large"):
            differing.append(slot.name)
            chosen = slot.owners[:1]
        else:
            problems.append(_difference(slot, versions.values()))
            continue
        if slot.kind not in _IN_DATA_FILES:
            for rank, index in chosen:
                senders[rank].append(index)
    refuse(problems)
    return senders, differing


def _difference(slot: ValueSlot, versions: Iterable[list[ValueOwner]]) -> str:
    """Say which ranks disagree on a value, given the owners of each version of it, and what to do."""
    sides = [name_ranks([rank for rank, _ in owners]) for owners in list(versions)[:4]]
    if slot.kind == "per_rank":
        remedy = f"it is declared to vary only over ({describe_axes(slot.axes)})"
    elif slot.kind == "attachment":
        remedy = "attach the same file on all ranks, or on just one"
    else:
        remedy = "wrap it in PerRank if each rank has its own, or in RankZero if one will do"
        if slot.name.endswith("/param_groups"):
            remedy += ". On pipeline stages, get the optimizer's state with flatten_optimizer_state_dict=True"
    return f"{slot.name} differs between {' and '.join(sides)}; {remedy}"
