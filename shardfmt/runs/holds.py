"""Keeps a checkpoint from being deleted, although a pruner may be at work in another process.

No store has a lock, so each side first says what it means to do, and then looks for the other. A reader
writes a hold, and then looks for a notice of deletion. A pruner writes a notice, and then looks for holds and
tags. However they interleave, at least one of them sees the other, and gives way.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Self

from shardfmt.engine.write.commit import new_save_id
from shardfmt.errors import DamagedError, NotFoundError, StorageError, UsageError, list_some
from shardfmt.format.strict_json import short_repr
from shardfmt.runs import names, records
from shardfmt.runs.disk import remove_if_empty
from shardfmt.runs.files import read_records, read_step, record_names, undamaged, write_record
from shardfmt.runs.records import Claim, Link
from shardfmt.storage import Store

DEFAULT_HOLD_SECONDS = 3600.0

_MAX_HOLD_SECONDS = 10 * 365 * 86400
_NOTICE_SECONDS = 3600.0  # for so long, a killed pruner's notice refuses holds on what it meant to delete
_SAVES_IN_A_NOTICE = 10_000  # keeps it within the size of a record

_own_notice: ContextVar[str] = ContextVar("shardfmt_own_notice", default="")


class Hold:
    """Keeps one checkpoint of a run from being pruned, until it is released or expires.

    `CheckpointManager.hold` makes one. As a context manager, it is released at the end of the block.

    Attributes:
        step: The step that is held.
        path: The path or URI of its checkpoint.

    Example:
        >>> manager = sf.CheckpointManager("run", keep_last=1)
        >>> _ = manager.save(1, {"w": torch.ones(2)})
        >>> with manager.hold("latest", seconds=600) as held:
        ...     _ = manager.save(2, {"w": torch.zeros(2)})
        ...     sf.open(held.path).read("w")
        tensor([1., 1.])
    """

    def __init__(self, run: Store, link: Link, step: int, seconds: float) -> None:
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if not (is_number and 0 < seconds <= _MAX_HOLD_SECONDS):
            raise UsageError(
                f"seconds is a positive number, up to ten years, not {short_repr(seconds)}; "
                "to keep a checkpoint for good, tag it"
            )
        self.step = step
        self.path = run.url(link.folder)
        self._run = run
        self._link = link
        self._seconds = seconds
        self._record = ""
        self._expires = -math.inf
        self.renew()

    def renew(self) -> None:
        """Hold the checkpoint for as many seconds again, counted from now.

        Raises:
            NotFoundError: The hold had expired or was released, and the checkpoint has been pruned.
        """
        if time.time() < self._expires:
            expires = self._write()
            if time.time() < self._expires:  # there was no gap, so no pruner can have missed it
                self._expires = expires
                return
        self.release()
        self._record = names.record_path(names.HOLDS, new_save_id())
        try:
            expires = self._write()
            _check_stays(self._run, self._link)
        except BaseException:
            self.release()
            raise
        self._expires = expires

    def release(self) -> None:
        """Let the checkpoint be pruned again. If storage fails, the hold lasts until it expires."""
        record, self._record, self._expires = self._record, "", -math.inf
        if record:
            with suppress(StorageError):
                self._run.delete(record)
            remove_if_empty(self._run, names.HOLDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Hold {self.path!r}>"

    def _write(self) -> float:
        expires = time.time() + self._seconds
        write_record(self._run, self._record, records.encode_hold(Claim([self._link], expires)))
        return expires


def is_being_deleted(run: Store, link: Link) -> bool:
    """Whether a pruner has given notice that it is about to delete this save."""
    ids = record_names(run.list(names.UNFINISHED), names.is_id, names.NOTICE_ENDING)
    notices = undamaged(read_records(run, ids, names.notice_path, records.decode_notice))
    notices.pop(_own_notice.get(), None)
    now = time.time()
    return any(link in notice.saves and notice.expires > now for notice in notices.values())


def _check_stays(run: Store, link: Link) -> None:
    """The notice is looked for first: a pruner withdraws it only after it has deleted the manifest."""
    url = run.url(link.folder)
    if is_being_deleted(run, link):
        raise NotFoundError(f"{url} is being pruned, so it is too late to keep it; choose a later checkpoint")
    info = read_step(run, link.folder, validate=False)
    if info is None or not (info.damage or info.save_id == link.save_id):
        raise NotFoundError(f"{url} is gone: it has just been pruned. Choose a later checkpoint")


class DeletionNotice:
    """A pruner's side: announces the checkpoints that it means to delete, and finds which must stay."""

    def __init__(self, run: Store, saves: Sequence[Link]) -> None:
        self._run = run
        self._saves = list(saves)
        self._id = new_save_id()
        self._attempted = False
        self._announced: set[Link] = set()
        self._renew_at = -math.inf
        self._protected: set[Link] = set()

    def is_protected(self, link: Link) -> bool:
        """Whether a hold or a tag has come in time. If not, and the notice could be written, none can now."""
        if link not in self._announced or time.time() > self._renew_at:
            first = self._saves.index(link)
            batch = self._saves[first : first + _SAVES_IN_A_NOTICE]
            self._announce(batch)
            try:
                self._protected |= _protected(self._run, set(batch))
            except BaseException:
                self._announced = set()  # the next question must not be answered without having looked
                raise
        return link in self._protected

    @contextmanager
    def ignored_by_this_thread(self) -> Iterator[None]:
        """For a `delete` hook, which may hold or tag the checkpoint that it is given."""
        token = _own_notice.set(self._id)
        try:
            yield
        finally:
            _own_notice.reset(token)

    def withdraw(self) -> None:
        if self._attempted:
            with suppress(StorageError):  # it expires
                self._run.delete(names.notice_path(self._id))

    def _announce(self, batch: list[Link]) -> None:
        now = time.time()
        self._attempted, self._announced = True, set()
        # A full disk has no room for a notice, and is when pruning is needed most. It has none for a hold
        # either, and since nothing counts as announced, the next deletion tries again.
        with suppress(StorageError):
            notice = records.encode_notice(Claim(batch, now + _NOTICE_SECONDS))
            write_record(self._run, names.notice_path(self._id), notice)
            self._announced, self._renew_at = set(batch), now + _NOTICE_SECONDS / 2


def _protected(run: Store, saves: set[Link]) -> set[Link]:
    """Those of `saves` that have a hold or a tag.

    A tagger writes its tag before it releases its hold, so holds are read first.
    """
    hold_path, tag_path = partial(names.record_path, names.HOLDS), partial(names.record_path, names.TAGS)
    hold_ids = record_names(run.list(names.HOLDS), names.is_id)
    holds = undamaged(read_records(run, hold_ids, hold_path, records.decode_hold))
    now = time.time()
    links = [link for hold in holds.values() if hold.expires > now for link in hold.saves]
    tags = read_records(run, record_names(run.list(names.TAGS), names.is_tag), tag_path, records.decode_tag)
    if unreadable := [name for name, tag in tags.items() if tag is None]:
        raise DamagedError(f"these tags are damaged: {list_some(unreadable)}; tag or untag them again")
    for tag in undamaged(tags).values():
        links += _possible_targets(run, tag, saves)
    by_folder = {save.folder: save for save in saves}
    return {by_folder[link.folder] for link in links if _may_be(link, by_folder.get(link.folder))}


def _may_be(link: Link, save: Link | None) -> bool:
    """A save whose manifest cannot be read has no id, and may be the one that any link means."""
    return save is not None and save.save_id in (link.save_id, "")


def _possible_targets(run: Store, tag: list[Link], saves: set[Link]) -> list[Link]:
    """A tag's links up to the first that is committed. Storage is asked only if the answer matters."""
    folders = {save.folder for save in saves}
    for position, link in enumerate(tag[:-1], start=1):
        if any(later.folder in folders for later in tag[position:]):
            info = read_step(run, link.folder, validate=False)
            if info is not None and info.save_id == link.save_id:
                return tag[:position]
    return tag
