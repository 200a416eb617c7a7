"""What the records of a run folder mean: which checkpoints count, in what order, and which is the latest."""

import itertools
import math
import time
from functools import cached_property

from shardfmt.errors import DamagedError, NotFoundError, StorageError, list_some
from shardfmt.runs.contents import RunContents
from shardfmt.runs.disk import broken_link_error
from shardfmt.runs.names import folder_name, parse_folder
from shardfmt.runs.records import DAMAGED, SUPERSEDED, Aside, Link, Marker, StepInfo

COMMITTED = "committed"


class History:
    """The checkpoints of the run at `url`, each known by the name of its folder. It does no I/O."""

    def __init__(self, url: str, contents: RunContents, nodes: int = 1) -> None:
        self.url = url
        self.contents = contents
        self.nodes = nodes
        self.steps = contents.steps
        self.run_id = self._find_run_id()
        self.markers = {key: mark for key, mark in contents.markers.items() if mark.run_id == self.run_id}
        """This run's markers, by save id."""
        self.recorded = {name: aside for name, aside in contents.aside.items() if self._applies(name, aside)}
        """The records that set a folder aside, without those about a save that it no longer holds."""
        self._by_commit = sorted(self._readable(), key=self._commit_order)
        self.aside = self._find_aside()
        """Why each checkpoint that does not count is set aside, whether or not a record says so yet."""
        self.live = sorted(self.steps.keys() - self.aside.keys(), key=self.by_step)
        """The checkpoints that count. Their steps rise in the order of their commits."""

    def owns(self, folder: str) -> bool:
        """Whether this run saved the checkpoint. Others were copied in, and are never deleted."""
        info, record = self.steps[folder], self.contents.record
        if not self.run_id or info.run_id != self.run_id:
            return False
        if record is None or info.origin in ("", record.origin, self.contents.origin):
            return True
        # A fork has the run's id too, so only what was saved before the folder was copied counts.
        return info.commit <= record.earlier_origins.get(info.origin, 0)

    def step(self, folder: str) -> int:
        if folder in self.steps:
            return self.steps[folder].step
        return parse_folder(folder)[0]

    def by_step(self, folder: str) -> tuple[int, int, str]:
        """A key that sorts folders by step, and then by attempt."""
        return self.step(folder), parse_folder(folder)[1], folder

    def link(self, folder: str) -> Link:
        return Link(folder, self.steps[folder].save_id)

    def status(self, folder: str) -> str:
        if folder in self.aside:
            return self.aside[folder].reason
        return COMMITTED

    def live_steps(self) -> list[StepInfo]:
        return [self.steps[folder] for folder in self.live]

    def last_commit(self) -> StepInfo | None:
        """The run's own checkpoint that comes last in the order of commits, even if it is set aside."""
        if self._by_commit and self.owns(self._by_commit[-1]):
            return self.steps[self._by_commit[-1]]
        return None

    def candidates(self) -> list[str]:
        """What an automatic resume tries, in turn. What was found damaged may have been repaired since."""
        folders = [folder for folder in self.steps if self.status(folder) != SUPERSEDED]
        return sorted(folders, key=self.by_step, reverse=True)

    def latest(self) -> str:
        """The folder of the latest checkpoint. It never passes over damage that nobody has been told of."""
        self.check_reachable()
        for folder in self.candidates():
            if folder not in self.aside:
                return folder
            if folder not in self.recorded:
                raise DamagedError(self.aside[folder].detail)
        message = f"the run {self.url} has no committed checkpoint"
        if self.aside:
            message += f"; these are set aside: {list_some(sorted(self.aside, key=self.by_step))}"
        raise NotFoundError(message)

    def unreachable(self) -> list[str]:
        """The broken links behind which a checkpoint that counts may lie, the highest step first."""
        superseded = {folder for folder, aside in self.recorded.items() if aside.reason == SUPERSEDED}
        return sorted(set(self.contents.unreachable) - superseded, key=self.by_step, reverse=True)

    def check_reachable(self) -> None:
        """Raise if the latest checkpoint may lie behind a broken link."""
        for folder in self.unreachable():
            if not self.live or self.by_step(folder) > self.by_step(self.live[-1]):
                raise self.broken_link(folder)

    def broken_link(self, folder: str) -> StorageError:
        return broken_link_error(f"{self.url}/{self.contents.unreachable[folder]}")

    def tagged(self, name: str) -> str | None:
        """The folder that a tag leads to: that of the first of its saves that is committed."""
        for link in self.contents.tags.get(name) or ():
            if self._holds(link):
                return link.folder
        return None

    @cached_property
    def tags(self) -> dict[str, str]:
        """The folder of each tag that leads somewhere."""
        return {name: folder for name in sorted(self.contents.tags) if (folder := self.tagged(name))}

    def held(self) -> set[str]:
        """The folders that have a hold which has not expired."""
        now = time.time()
        holds = [hold for hold in self.contents.holds.values() if hold.expires > now]
        return {link.folder for hold in holds for link in hold.saves if self._holds(link)}

    def protected(self) -> set[str]:
        """The folders that a tag or a hold keeps from being deleted."""
        folders = self.held()
        for links in self.contents.tags.values():
            for link in filter(self._holds, links or ()):
                folders.add(link.folder)
                if not self.steps[link.folder].damage:  # else it may be another save, and the next counts too
                    break
        return folders

    def being_deleted(self) -> set[Link]:
        """The saves that a pruner has given notice of. It may yet find that one is protected."""
        now = time.time()
        notices = [notice for notice in self.contents.notices.values() if notice.expires > now]
        return {link for notice in notices for link in notice.saves}

    def unfinished(self) -> dict[str, Marker]:
        """This run's saves that are in progress, were killed, or are half deleted, by their ids."""
        found = {}
        for save_id, marker in self.markers.items():
            info = self.steps.get(marker.folder)
            if info is None or info.save_id not in (save_id, ""):
                found[save_id] = marker
        return found

    def is_revoked(self, save_id: str) -> bool:
        """Whether a save that has a marker was taken for dead, and has lost its lease."""
        return bool(self.markers[save_id].writer) and save_id not in self.contents.leases

    def foreign(self) -> list[str]:
        """Step folders that hold no checkpoint and are not known as ours, such as a half-finished copy."""
        known = {marker.folder for marker in self.markers.values()} | self.recorded.keys()
        return sorted(set(self.contents.bare).difference(known, self.contents.empty), key=self.by_step)

    def unrecorded(self) -> dict[str, Aside]:
        """The checkpoints that are set aside for a reason that no record gives yet."""
        reasons = {folder: aside.reason for folder, aside in self.recorded.items()}
        return {folder: aside for folder, aside in self.aside.items() if reasons.get(folder) != aside.reason}

    def free_folder(self, step: int) -> str:
        """A folder in which saving `step` harms nothing. One with our own remains in it will do."""
        contents = self.contents
        taken = {*self.steps, *contents.aside, *contents.torn, *contents.unreachable, *contents.blocked}
        taken.update(self.foreign())
        taken.update(link.folder for link in self.being_deleted())  # a slow pruner may yet delete there
        names = (folder_name(step, attempt) for attempt in itertools.count())
        return next(name for name in names if name not in taken)

    def superseded_by(self, folder: str, successor: str) -> Aside:
        return Aside(SUPERSEDED, f"{successor} was committed after it", self.steps[folder].save_id)

    def _find_run_id(self) -> str:
        if self.contents.record is not None:
            return self.contents.record.run_id
        saves = [(info.commit, info.run_id) for info in self.steps.values() if info.run_id]
        return max(saves, default=(0, ""))[1]

    def _applies(self, folder: str, aside: Aside) -> bool:
        info = self.steps.get(folder)
        return info is None or not aside.save_id or info.save_id in (aside.save_id, "")

    def _holds(self, link: Link) -> bool:
        """Whether the save is in its folder. A manifest that cannot be read may be any save's."""
        info = self.steps.get(link.folder)
        return info is not None and (bool(info.damage) or info.save_id == link.save_id)

    def _readable(self) -> list[str]:
        return [folder for folder, info in self.steps.items() if not info.damage]

    def _commit_order(self, folder: str) -> tuple[int, tuple[int, int, str]]:
        commit = self.steps[folder].commit if self.owns(folder) else 0
        return commit, self.by_step(folder)

    def _find_aside(self) -> dict[str, Aside]:
        found = {}
        for folder, info in self.steps.items():
            if folder in self.recorded:
                found[folder] = self.recorded[folder]
            elif info.damage:
                found[folder] = Aside(DAMAGED, info.damage, info.save_id)
        # Going back in time, a checkpoint counts only if its step is below that of every later commit.
        lowest_step, successor = math.inf, ""
        for folder in reversed(self._by_commit):
            if self.step(folder) < lowest_step:
                lowest_step, successor = self.step(folder), folder
            elif folder not in found or found[folder].reason != SUPERSEDED:
                found[folder] = self.superseded_by(folder, successor)
        return found
