"""Reads a stored shard once for all the files that take columns out of it.

A column slice is spread over every block of its shard. So if a shard is cut into four by columns, and each
file is written by itself, the shard is read and hashed four times. Here such files are written side by side,
each on its own thread, and their threads meet to read a band of rows for all.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from shardfmt.engine.offline.plan import PlannedFile
from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.write.data_file import Entry
from shardfmt.errors import CheckpointError
from shardfmt.format.catalogue import BLOCK_BYTES, TensorInfo
from shardfmt.layout import Box, Layout
from shardfmt.layout.boxes import box_shape, full_box, intersect
from shardfmt.layout.layout import box_layout, checked_layout

Result = TypeVar("Result")


class _ColumnSlice(NamedTuple):
    """A piece to be written that has only a part of each of its rows."""

    key: str
    """Its entry in the file."""
    tensor: TensorInfo
    box: Box


def group_files(
    source: Source, files: Sequence[PlannedFile], most: int, window: int
) -> list[list[PlannedFile]]:
    """Put files that cut the same stored shards into groups of up to `most`. Any other is a group alone."""
    siblings: defaultdict[object, list[PlannedFile]] = defaultdict(list)
    for file in files:
        slices = _column_slices(source, file, window) if most > 1 else []
        if slices:
            rows = tuple([(each.tensor.name, each.box[0], box_shape(each.box)) for each in slices])
            siblings[rows, _pieces_under(slices[0])].append(file)
        else:
            siblings[file.name].append(file)
    return [
        group[start : start + most] for group in siblings.values() for start in range(0, len(group), most)
    ]


def _column_slices(source: Source, file: PlannedFile, window: int) -> list[_ColumnSlice]:
    """Those that are large enough to be worth a meeting, and have rows that fit in a window."""
    found = []
    for key, name, layout in file.pieces():
        tensor = source.catalogue.tensors[name]
        is_one_box = len(layout._boxes) == 1 and layout.flat_range is None and layout._real == layout._numel
        if not is_one_box or layout.shape[1:] == tensor.shape[1:]:
            continue
        nbytes = layout._numel * tensor.dtype.itemsize
        if nbytes >= BLOCK_BYTES // 4 and nbytes // layout.shape[0] <= window:
            found.append(_ColumnSlice(key, tensor, layout._regions[0].box))
    return found


def _pieces_under(column_slice: _ColumnSlice) -> tuple[int, ...]:
    """The indices of the stored pieces that a slice is cut from."""
    return tuple(
        index
        for index, piece in enumerate(column_slice.tensor.pieces)
        if any(intersect(region.box, column_slice.box) for region in piece.layout._regions)
    )


def write_side_by_side(
    source: Source, group: Sequence[PlannedFile], window: int, write: Callable[[PlannedFile], Result]
) -> list[Result]:
    """Call `write` for each file of a group from `group_files`, all at once, with their reads shared."""
    reader = _BandReader(source, [_column_slices(source, file, window) for file in group], window)

    results: dict[int, Result] = {}

    def write_member(member: int) -> None:
        file = group[member]
        with reader.noting_failure():
            results[member] = write(file._replace(entries=partial(reader.shared_entries, member, file)))

    # Not `run_all`, which may make do with fewer threads: these wait for each other.
    threads = []
    with reader.noting_failure():
        for member in range(1, len(group)):
            thread = threading.Thread(
                target=copy_context().run, args=(write_member, member), name="shardfmt-io"
            )
            thread.start()
            threads.append(thread)
    write_member(0)
    for thread in threads:
        while thread.is_alive():
            with reader.noting_failure():  # such as Ctrl-C, after which no thread may go on writing
                thread.join()
    if reader.failure is not None:
        raise reader.failure
    return [results[member] for member in range(len(group))]


class _BandReader:
    """The meeting point of a group's threads. Once all are done with one band, the last reads the next."""

    def __init__(self, source: Source, slices: list[list[_ColumnSlice]], window: int) -> None:
        self._source = source
        self._slices = slices  # for each member; they agree in all but their columns
        self._window = window
        self._barrier = threading.Barrier(len(slices), action=self._read_band)
        self._asked = [(0, 0, 0)] * len(slices)  # by each member: a slice's index, and a range of its rows
        self._shared: list[set[tuple[int, int]]] = [set() for _ in slices]  # the bands that each has had
        self._buffer = memoryview(bytearray(window * len(slices)))
        self._failures: list[BaseException] = []

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Keep an error for later, and release the members that wait."""
        try:
            yield
        except BaseException as error:
            self._failures.append(error)
            self._barrier.abort()

    @property
    def failure(self) -> BaseException | None:
        """The first error of any member. A broken barrier only follows from that."""
        causes = [error for error in self._failures if not isinstance(error, threading.BrokenBarrierError)]
        return next(iter(causes or self._failures), None)

    def shared_entries(self, member: int, file: PlannedFile) -> list[Entry]:
        """The entries of a member's file, of which the column slices now come from here."""
        indices = {each.key: index for index, each in enumerate(self._slices[member])}
        entries = file.entries()
        for position, entry in enumerate(entries):
            if entry.info.key in indices:
                entries[position] = replace(
                    entry, chunks=partial(self._chunks, member, indices[entry.info.key])
                )
        return entries

    def _chunks(self, member: int, index: int) -> Iterator[memoryview]:
        _, tensor, box = self._slices[member][index]
        row_bytes = math.prod(box_shape(box)[1:]) * tensor.dtype.itemsize
        first_row, end_row = box[0]
        band_rows = self._window // row_bytes
        for start in range(first_row, end_row, band_rows):
            stop = min(start + band_rows, end_row)
            if (index, start) in self._shared[member]:  # its upload began anew, and must catch up alone
                band = box_layout(tensor.shape, ((start, stop), *box[1:]))
                yield from self._source.stream(tensor, band, self._window)
                continue
            self._shared[member].add((index, start))
            self._asked[member] = (index, start, stop)
            self._barrier.wait()
            nbytes = (stop - start) * row_bytes
            yield self._buffer[member * nbytes : (member + 1) * nbytes]

    def _read_band(self) -> None:
        if len(set(self._asked)) > 1:
            raise CheckpointError("files that share their reads have asked for different rows")
        index, start, stop = self._asked[0]
        tensor = self._slices[0][index].tensor
        layout = _stacked(tensor, [((start, stop), *slices[index].box[1:]) for slices in self._slices])
        target = self._buffer[: layout._numel * tensor.dtype.itemsize]
        self._source.read([Request(tensor, layout, target)], memory=self._window)


def _stacked(tensor: TensorInfo, boxes: list[Box]) -> Layout:
    """The layout of a tensor that holds equally shaped `boxes`, one below the other."""
    rows, *rest = box_shape(boxes[0])
    pairs = [
        (((index * rows, (index + 1) * rows), *full_box(tuple(rest))), box) for index, box in enumerate(boxes)
    ]
    return checked_layout(tensor.shape, (rows * len(boxes), *rest), tuple(pairs), None)
