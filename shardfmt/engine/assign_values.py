"""Decides which rank stores each value, and checks that ranks which share one agree on it."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from shardfmt.engine.assign import Files, subtree_of
from shardfmt.engine.holdings import refuse
from shardfmt.engine.offers import Offer, ValueKind, ValueOffer, by_schema
from shardfmt.errors import UsageError, name_ranks
from shardfmt.format.catalogue import Blob, Catalogue, PerRankValue
from shardfmt.layout import Axes
from shardfmt.layout.mesh import describe_axes, ravel, unravel

RANK_AXIS = "rank"  # what per-rank values vary over when no mesh is known


class Slot(NamedTuple):
    """One value to store, and the ranks that hold it, each with its index in their schema."""

    name: str
    kind: ValueKind
    holders: list[tuple[int, int]]
    axes: Axes = ()
    place: int = 0


def common_mesh(offers: Sequence[Offer]) -> Axes:
    """The mesh on which every rank has a place of its own, if there is one."""
    meshes = {offer.mesh for offer in offers}
    return meshes.pop() if len(meshes) == 1 and len({offer.place for offer in offers}) == len(offers) else ()


def find_slots(offers: Sequence[Offer], mesh: Axes, branches: Container[str]) -> list[Slot]:
    """`branches` are the names that have others below them."""
    held: defaultdict[tuple[str, bool], dict[ValueOffer, list[tuple[int, int]]]] = defaultdict(dict)
    for schema, ranks in by_schema(enumerate(offers)):
        for index, value in enumerate(schema.values):
            if (
                value.kind != "empty" or value.name not in branches
            ):  # a stage may have nothing to put in a dict
                forms = held[value.name, value.kind == "attachment"]
                forms.setdefault(value, []).extend([(rank, index) for rank in ranks])
    slots, problems = [], []
    for (name, _), forms in held.items():
        value, holders = next(iter(forms.items()))
        if len(forms) > 1:
            problems.append(_differs(Slot(name, "inline", []), [[r for r, _ in h] for h in forms.values()]))
        elif value.kind == "per_rank":
            slots += _per_rank_slots(value, sorted(holders), offers, mesh)
        else:
            slots.append(Slot(name, value.kind, sorted(holders)))
    refuse(problems)
    return slots


def varying_axes(name: str, over: Sequence[str] | None, mesh: Axes, ranks: int) -> Axes:
    if over is None:
        return mesh or ((RANK_AXIS, ranks),)
    if ranks > 1 and (unknown := [axis for axis in over if axis not in dict(mesh)]):
        known = (
            f"the mesh ({describe_axes(mesh)}) has no such axis" if mesh else "no mesh is known; pass mesh="
        )
        raise UsageError(f"{name} varies over {', '.join(unknown)}, but {known}")
    return tuple([(axis, size) for axis, size in mesh if axis in over] or [(axis, 1) for axis in over])


def _per_rank_slots(
    value: ValueOffer, holders: list[tuple[int, int]], offers: Sequence[Offer], mesh: Axes
) -> list[Slot]:
    axes = varying_axes(value.name, value.over, mesh, len(offers))
    places: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for rank, index in holders:
        coordinates = unravel(mesh, offers[rank].place) if mesh else {RANK_AXIS: rank}
        places[ravel(axes, coordinates)].append((rank, index))
    return [Slot(value.name, "per_rank", sharers, axes, place) for place, sharers in places.items()]


def assign_blobs(slots: Sequence[Slot], ranks: Container[int], files: Files, catalogue: Catalogue) -> None:
    """Give each value that lies in a data file to the first of `ranks` that holds it."""
    per_rank: dict[str, list[tuple[Blob, int] | None]] = {}
    for name, kind, holders, axes, place in slots:
        rank, index = next((holder for holder in holders if holder[0] in ranks), (-1, -1))
        if rank < 0 or kind not in ("large", "per_rank", "attachment"):
            continue
        file = files.room(rank, "" if kind == "attachment" else subtree_of(name), 0)
        file.blobs.append((index, place))
        if kind == "attachment":
            catalogue.attachments[name] = Blob(file.name)
        elif kind == "large":
            catalogue.values[name] = Blob(file.name)
        else:
            if name not in per_rank:
                per_rank[name] = [None] * math.prod(size for _, size in axes)
                catalogue.values[name] = PerRankValue(axes, per_rank[name])
            per_rank[name][place] = (Blob(file.name), rank)


def choose_senders(slots: Sequence[Slot], digests: Sequence[Sequence[str]]) -> Mapping[int, list[int]]:
    """Check this save's values by their digests. Returns, by rank, the values that it must send to rank 0."""
    senders, problems = defaultdict(list), []
    for slot in slots:
        versions: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for rank, index in slot.holders:
            versions[digests[rank][index]].append((rank, index))
        if len(versions) > 1 and slot.kind != "merged":
            problems.append(_differs(slot, [[rank for rank, _ in holders] for holders in versions.values()]))
        elif slot.kind in ("inline", "empty", "merged"):
            for (rank, index), *_ in versions.values():
                senders[rank].append(index)
    refuse(problems)
    return senders


def _differs(slot: Slot, sides: Sequence[Sequence[int]]) -> str:
    remedy = {
        "per_rank": f"it is declared to vary only over ({describe_axes(slot.axes)})",
        "attachment": "attach the same file on all ranks, or on just one",
    }.get(slot.kind, "wrap it in PerRank if each rank has its own")
    return f"{slot.name} differs between {' and '.join(map(name_ranks, sides[:4]))}; {remedy}"
