"""What the records of a run folder mean: which checkpoints count, in what order, and which is the latest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardfmt.errors import DamagedError, NotFoundError, name_ranks, some
from shardfmt.format.run import DAMAGED, SUPERSEDED, Aside, Link, Marker, Stamp, folder_name, parse_folder
from shardfmt.format.strict_json import Json

COMMITTED = "committed"


class Contents(NamedTuple):
    """What was found in a run folder. It is plain data, so that ranks can send it to each other."""

    run_id: str
    stamps: dict[str, Stamp]
    """By step folder, for those with a manifest."""
    bare: list[str]
    """The step folders with no manifest."""
    markers: dict[str, Marker]
    """By save id."""
    aside: dict[str, Aside]
    tags: dict[str, list[Link] | None]
    """None stands for a damaged record."""
    positions: list[str]
    drafts: list[str]
    torn: Sequence[str] = ()
    """The bare folders in which some nodes have a manifest."""

    @classmethod
    def from_lists(cls, message: Json) -> Contents:
        sent = cls(*message)
        return sent._replace(
            stamps={folder: Stamp(*stamp) for folder, stamp in sent.stamps.items()},
            markers={save_id: Marker(*marker) for save_id, marker in sent.markers.items()},
            aside={folder: Aside(*aside) for folder, aside in sent.aside.items()},
            tags={name: links and [Link(*link) for link in links] for name, links in sent.tags.items()},
        )


def merge_nodes(nodes: Mapping[int, Contents]) -> Contents:
    """One run from the folders of several nodes, each under a rank that sees it."""
    views = list(nodes.values())[::-1]  # where they differ, the lowest rank's record stands
    markers = {save_id: marker for view in views for save_id, marker in view.markers.items()}
    stamps, torn = {}, []
    for folder, stamp in {folder: stamp for view in views for folder, stamp in view.stamps.items()}.items():
        parts = {rank: view.stamps.get(folder) for rank, view in nodes.items()}
        damage = next((part.damage for part in parts.values() if part and part.damage), "")
        lacking = [rank for rank, part in parts.items() if part is None or part.save_id != stamp.save_id]
        if lacking and not damage and stamp.save_id in markers:
            torn.append(folder)
            continue
        if lacking and not damage:
            damage = f"{folder} is missing from the folder of {name_ranks(lacking)}"
        stamps[folder] = stamp._replace(damage=damage)
    return Contents(
        views[0].run_id if len({view.run_id for view in views}) == 1 else "",
        stamps,
        sorted({*torn, *(folder for view in views for folder in view.bare)} - stamps.keys()),
        markers,
        {folder: aside for view in views for folder, aside in view.aside.items()},
        {name: links for view in views for name, links in view.tags.items()},
        sorted({name for view in views for name in view.positions}),
        sorted({path for view in views for path in view.drafts}),
        torn,
    )


class History:
    """The checkpoints of the run at `url`, each known by the name of its folder."""

    def __init__(self, url: str, contents: Contents, nodes: int = 1) -> None:
        self.url, self.contents, self.nodes = url, contents, nodes
        self.stamps = contents.stamps
        newest = max(((s.commit, s.run_id) for s in self.stamps.values() if s.run_id), default=(0, ""))
        self.run_id = contents.run_id or newest[1]
        self.markers = {key: mark for key, mark in contents.markers.items() if mark.run_id == self.run_id}
        self.aside = self._find_aside()
        """Why each checkpoint that does not count is set aside, whether or not a record says so yet."""
        self.live = sorted(self.stamps.keys() - self.aside.keys(), key=self.by_step)
        """The checkpoints that count. Their steps rise in the order of their commits."""

    def owns(self, folder: str) -> bool:
        """Whether this run saved the checkpoint. Others were copied in, and are never deleted."""
        return bool(self.run_id) and self.stamps[folder].run_id == self.run_id

    def step(self, folder: str) -> int:
        return self.stamps[folder].step if folder in self.stamps else parse_folder(folder)[0]

    def by_step(self, folder: str) -> tuple[int, int, str]:
        return self.step(folder), parse_folder(folder)[1], folder

    def status(self, folder: str) -> str:
        return self.aside[folder].reason if folder in self.aside else COMMITTED

    def _by_commit(self, folder: str) -> tuple[int, tuple[int, int, str]]:
        return self.stamps[folder].commit if self.owns(folder) else 0, self.by_step(folder)

    def _find_aside(self) -> dict[str, Aside]:
        found = {
            folder: Aside(DAMAGED, stamp.damage) for folder, stamp in self.stamps.items() if stamp.damage
        }
        readable = sorted(self.stamps.keys() - found.keys(), key=self._by_commit, reverse=True)
        found.update({folder: a for folder, a in self.contents.aside.items() if folder in self.stamps})
        lowest, successor = math.inf, ""
        for folder in readable:
            if self.step(folder) < lowest:
                lowest, successor = self.step(folder), folder
            elif folder not in found or found[folder].reason != SUPERSEDED:
                found[folder] = superseded_by(successor)
        return found

    def candidates(self) -> list[str]:
        """What an automatic resume tries, in turn. What was found damaged may have been repaired since."""
        folders = [folder for folder in self.stamps if self.status(folder) != SUPERSEDED]
        return sorted(folders, key=self.by_step, reverse=True)

    def latest(self) -> str:
        """Never passes over damage that nobody has been told of."""
        for folder in self.candidates():
            if folder not in self.aside:
                return folder
            if folder not in self.contents.aside:
                raise DamagedError(self.aside[folder].detail)
        rest = f"; these are set aside: {some(sorted(self.aside, key=self.by_step))}" if self.aside else ""
        raise NotFoundError(f"the run {self.url} has no committed checkpoint{rest}")

    def tagged(self, name: str) -> str | None:
        """The first of a tag's saves that is committed."""
        for folder, save_id in self.contents.tags.get(name) or ():
            stamp = self.stamps.get(folder)
            if stamp is not None and (stamp.damage or stamp.save_id == save_id):
                return folder
        return None

    def tags(self) -> dict[str, str]:
        return {name: folder for name in sorted(self.contents.tags) if (folder := self.tagged(name))}

    def unfinished(self) -> dict[str, Marker]:
        """This run's saves that are in progress, were killed, or are half deleted, by their ids."""
        return {
            save_id: marker
            for save_id, marker in self.markers.items()
            if (stamp := self.stamps.get(marker.folder)) is None or stamp.save_id not in (save_id, "")
        }

    def foreign(self) -> list[str]:
        """Step folders that hold no checkpoint and are not known as ours, such as a half-finished copy."""
        known = {marker.folder for marker in self.markers.values()} | self.contents.aside.keys()
        return sorted(set(self.contents.bare) - known, key=self.by_step)

    def next_commit(self) -> int:
        records: list[Stamp | Marker] = [*self.stamps.values(), *self.markers.values()]
        return max((record.commit for record in records if record.run_id == self.run_id), default=0) + 1

    def free_folder(self, step: int) -> str:
        """A folder in which saving `step` harms nothing. One with our own remains in it will do."""
        taken = {*self.stamps, *self.contents.aside, *self.contents.torn, *self.foreign()}
        return next(name for n in itertools.count() if (name := folder_name(step, n)) not in taken)


def superseded_by(folder: str) -> Aside:
    return Aside(SUPERSEDED, f"{folder} was committed after it")
