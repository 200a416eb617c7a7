"""Writes one object: in one request if it is small, else in parts that travel side by side."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import obstore
from obstore.exceptions import AlreadyExistsError, GenericError

from shardfmt.errors import ExistsError, StorageError, UsageError, warn
from shardfmt.integers import ceil_div, round_up
from shardfmt.storage.base import Buffer
from shardfmt.storage.cloud.bucket import Bucket, Unsettled, growing_pauses
from shardfmt.storage.cloud.faults import is_about_a_part, is_passing

if TYPE_CHECKING:
    from obstore import WritableFile

# The limits of S3. Those of Google and Azure are no tighter.
_MIN_PART = 5 << 20
_MAX_REQUEST = 5 << 30
_MAX_PARTS = 10_000

_PLANNED_PARTS = _MAX_PARTS * 9 // 10  # the size that we are told is an estimate
_AMPLE_PART = 32 << 20  # larger ones are no faster, and cost more to send again
_MOST_IN_FLIGHT = 16
_SLICE = 512 << 10  # chunks are copied into slices of this size, which obstore keeps until they are sent
_STAMP = "shardfmt"  # an attribute of the object, by which a write knows its own work

_log = logging.getLogger(__name__)


class Parts(NamedTuple):
    """How an upload is divided."""

    size: int
    in_flight: int
    """Counts the part that is being filled."""


def plan_parts(size: int, memory: int) -> Parts:
    """Parts that fit in `memory`, unless even one of the least size that will do is larger."""
    part = max(_MIN_PART, ceil_div(size, _PLANNED_PARTS), min(memory // 8, _AMPLE_PART))
    part = round_up(part, _SLICE)
    if part > _MAX_REQUEST:
        raise UsageError(f"a file of {size} bytes is too large for an object store; write several")
    return Parts(part, min(max((memory - _SLICE) // part, 1), _MOST_IN_FLIGHT))


class _PartFailed(Exception):
    """A part of an upload met a passing fault that obstore did not outlast."""

    def __init__(self, error: StorageError, seconds: float) -> None:
        self.error = error
        self.seconds = seconds
        """For how long obstore tried."""


class Upload:
    """One object on its way to a bucket."""

    def __init__(self, bucket: Bucket, key: str, overwrite: bool) -> None:
        self._bucket = bucket
        self._key = key
        self._overwrite = overwrite
        self._attributes = {_STAMP: os.urandom(16).hex()}

    def run(self, chunks: Iterable[Buffer], size: int, memory: int) -> None:
        """Write the object.

        obstore sends a part again after most passing faults, but not after all, and only while its signature
        is fresh. It offers no way to send one part, so beyond that the upload begins anew, if `chunks` can.
        """
        patience, pauses = self._bucket.patience, growing_pauses()
        while True:
            try:
                return self._try(chunks, size, memory)
            except _PartFailed as failure:
                error, patience = failure.error, patience - failure.seconds
            if patience <= 0 or isinstance(chunks, Iterator):
                raise error
            _log.info("beginning an upload anew: %s", error)
            pause = min(next(pauses), patience)
            time.sleep(pause)
            patience -= pause

    def _try(self, chunks: Iterable[Buffer], size: int, memory: int) -> None:
        parts = plan_parts(size, memory)
        self._check_vacant()  # spares the upload, and guards a server that ignores conditions
        # Only a single request can be conditional, so a file that must be new goes in one if it can.
        most_in_one_request = parts.size
        if not self._overwrite:
            if isinstance(chunks, list) and size <= _MAX_REQUEST // 2:
                return self._put(chunks)
            if size < min(memory - _SLICE, _MAX_REQUEST):
                most_in_one_request = max(parts.size, size + 1)

        slices = _slices(chunks)
        start: list[Buffer] = []
        for piece in slices:
            start.append(piece)
            if len(piece) == _SLICE and len(start) * _SLICE >= most_in_one_request:
                break
        else:
            return self._put(start)
        if parts.size > memory:
            warn(
                f"writing {self._bucket.url(self._key)} takes {parts.size} bytes of memory for a part, "
                f"more than its share of {memory}; allow more memory"
            )
        return self._put_parts(start, slices, parts)

    def _put(self, content: list[Buffer]) -> None:
        put = partial(
            obstore.put,
            self._bucket.client,
            self._key,
            content,
            attributes=self._attributes,
            use_multipart=False,
        )

        def create() -> bool:
            try:
                put(mode="create")
            except NotImplementedError:  # the user has turned conditions off, for a server that has none
                put()
            except (AlreadyExistsError, GenericError) as error:
                # A retry can meet its own first try, and a server may refuse a long request by hanging up.
                if (ours := self._is_ours()) is not None:
                    return ours
                if isinstance(error, AlreadyExistsError):  # S3 also says this of a rival that may yet fail
                    raise Unsettled("another write to it is under way") from None
                raise
            return True

        if not self._bucket.attempt("write", self._key, put if self._overwrite else create):
            raise self._exists()

    def _put_parts(self, start: list[Buffer], rest: Iterator[Buffer], parts: Parts) -> None:
        """Pushes to a writer. `obstore.put` would pull from inside its event loop, where a producer that
        reads from an object store cannot run.
        """
        writer = self._bucket.attempt("write", self._key, lambda: self._begin(start, parts))
        start.clear()
        try:
            for piece in rest:
                self._send(partial(writer.write, piece))
            self._check_vacant()
        except BaseException:
            _abort(writer)
            raise
        try:
            self._send(writer.close)
        except _PartFailed:
            _abort(writer)
            raise
        except StorageError:
            if not self._is_ours():  # else the upload was completed, and only the answer was lost
                raise

    def _send(self, call: Callable[[], object]) -> None:
        """Make a call to obstore's writer, which is of no use after an error."""
        started, part_failed = time.monotonic(), False

        def request() -> None:
            nonlocal part_failed
            try:
                call()
            except Exception as error:
                part_failed = is_passing(error) and is_about_a_part(error)
                raise

        try:
            self._bucket.attempt("write", self._key, request, repeatable=False)
        except StorageError as error:
            if part_failed:
                raise _PartFailed(error, time.monotonic() - started) from None
            raise

    def _begin(self, start: list[Buffer], parts: Parts) -> WritableFile:
        writer = obstore.open_writer(
            self._bucket.uploader,
            self._key,
            attributes=self._attributes,
            buffer_size=parts.size,
            max_concurrency=parts.in_flight,
        )
        try:
            for piece in start:
                writer.write(piece)
        except BaseException:
            _abort(writer)
            raise
        return writer

    def _is_ours(self) -> bool | None:
        """Whether this upload made the object that is there now. None if there is none."""
        found = self._bucket.head(self._key)
        return None if found is None else found.attributes.get(_STAMP) == self._attributes[_STAMP]

    def _check_vacant(self) -> None:
        if not self._overwrite and self._bucket.head(self._key) is not None:
            raise self._exists()

    def _exists(self) -> ExistsError:
        return ExistsError(f"{self._bucket.url(self._key)} already exists")


def _slices(chunks: Iterable[Buffer]) -> Iterator[Buffer]:
    """Copies of the bytes, all but the last of the same size."""
    piece = bytearray()
    for chunk in chunks:
        view, done = memoryview(chunk), 0
        while done < len(view):
            room = _SLICE - len(piece)
            piece += view[done : done + room]
            done += room
            if len(piece) == _SLICE:
                yield piece
                piece = bytearray()
        view.release()  # the producer may resize its buffer
    if piece:
        yield piece


def _abort(writer: WritableFile) -> None:
    """Discard the parts. If that fails too they stay invisible, and the first error is the one to report."""
    with suppress(Exception):
        writer.__exit__(Exception, None, None)  # obstore has no other way to ask for it
