"""What was found in a run folder, or in the folders of several nodes together."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardfmt.errors import name_ranks
from shardfmt.runs.records import Aside, Claim, Link, Marker, RunRecord, StepInfo


@dataclass
class RunContents:
    """The files of a run folder as plain data, which ranks can send each other. `History` interprets it."""

    origin: str = ""
    """Which copy of the run folder this is."""
    record: RunRecord | None = None
    """None if it is absent or damaged."""
    has_record_file: bool = False
    has_index: bool = False
    has_shared_files: bool = False
    steps: dict[str, StepInfo] = field(default_factory=dict)
    """By step folder, for those with a manifest."""
    bare: list[str] = field(default_factory=list)
    """The step folders that hold no checkpoint."""
    empty: list[str] = field(default_factory=list)
    """The bare folders of a bucket that hold nothing. Some servers list one after its last file has gone."""
    torn: list[str] = field(default_factory=list)
    """The bare folders that do have a manifest: on some nodes only, or over data that was cleared."""
    unreachable: dict[str, str] = field(default_factory=dict)
    """For each step folder that is a broken link, or whose manifest is one: the path of that link."""
    blocked: list[str] = field(default_factory=list)
    """The files that have the name of a step folder."""
    markers: dict[str, Marker] = field(default_factory=dict)
    """By save id."""
    leases: list[str] = field(default_factory=list)
    """The ids of the saves that have one."""
    notices: dict[str, Claim] = field(default_factory=dict)
    """What pruners are about to delete."""
    aside: dict[str, Aside] = field(default_factory=dict)
    tags: dict[str, list[Link] | None] = field(default_factory=dict)
    """Those that the scan was asked for. None stands for a damaged record."""
    holds: dict[str, Claim] = field(default_factory=dict)
    positions: list[str] = field(default_factory=list)
    drafts: list[str] = field(default_factory=list)
    """The paths of files that were never published."""


def merge_nodes(nodes: Mapping[int, RunContents]) -> RunContents:
    """One run from the folders of several nodes, each under a rank that sees it."""
    first = nodes[min(nodes)]
    merged = RunContents(first.origin, first.record, first.has_record_file)
    for rank in sorted(nodes, reverse=True):  # where they differ, the lowest rank's record stands
        node = nodes[rank]
        if node.record != first.record:
            merged.record = None
        merged.has_shared_files |= node.has_shared_files
        merged.steps |= node.steps
        merged.markers |= node.markers
        merged.notices |= node.notices
        merged.aside |= node.aside
        merged.tags |= node.tags
        merged.holds |= node.holds
        merged.bare += node.bare
        merged.empty += node.empty
        merged.torn += node.torn
        merged.unreachable |= node.unreachable
        merged.blocked += node.blocked
        merged.leases += node.leases
        merged.positions += node.positions
        merged.drafts += node.drafts
    for folder in list(merged.steps):
        _check_on_all_nodes(merged, folder, nodes)
    merged.bare = sorted({*merged.bare, *merged.torn} - merged.steps.keys())
    merged.positions = sorted(set(merged.positions))
    return merged


def _check_on_all_nodes(merged: RunContents, folder: str, nodes: Mapping[int, RunContents]) -> None:
    """A step that some node lacks is unfinished while it has a marker, and is damaged otherwise."""
    info = merged.steps[folder]
    lacking = []
    for rank, node in nodes.items():
        part = node.steps.get(folder)
        if part is not None and part.damage:
            merged.steps[folder] = info._replace(damage=part.damage)
            return
        if part is None or part.save_id != info.save_id:
            lacking.append(rank)
    if not lacking:
        # Each node thins its own part. It is no longer whole once any has, and is not done until all have.
        parts = [node.steps[folder] for node in nodes.values()]
        optimizer = next((part.optimizer for part in parts if part.optimizer != "none"), info.optimizer)
        merged.steps[folder] = info._replace(thinned=any(part.thinned for part in parts), optimizer=optimizer)
        return
    if info.save_id in merged.markers:
        del merged.steps[folder]
        merged.torn.append(folder)
    else:
        damage = f"{folder} is missing from the folder of {name_ranks(lacking)}"
        merged.steps[folder] = info._replace(damage=damage)
