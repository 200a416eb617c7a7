"""An open checkpoint of any format: its catalogue, and the means to read what that lists."""

import bisect
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from shardfmt.engine.files import DataFile, read_data_file, read_fully
from shardfmt.engine.meter import Meter
from shardfmt.engine.reads import Batch, Extent, Read, batches, buffers_for, deliver, scratch_bytes
from shardfmt.engine.steps import RUN_BYTES, block_steps, zero
from shardfmt.engine.threads import cores, run_all
from shardfmt.errors import DamagedError, MismatchError, NotFoundError, UsageError
from shardfmt.format import strict_json
from shardfmt.format.catalogue import Blob, Catalogue, InlineValue, PerRankValue, Piece, TensorInfo, Value
from shardfmt.format.header import HASH_BYTES, piece_key
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.safetensors import Span
from shardfmt.format.strict_json import Json, blame, damaged
from shardfmt.format.values import decode_value
from shardfmt.layout import Copy, Layout
from shardfmt.layout.layout import whole_layout, window
from shardfmt.layout.mesh import unravel
from shardfmt.storage import Store

_LOCAL_BATCH = RUN_BYTES
_REMOTE_BATCH = 8 << 20  # long enough to hide a request's latency
_REMOTE_GAP = 256 << 10  # cheaper to read through than to make another request
_MAX_THREADS = 8
# Each read empties the core's cache, so Python is much quicker at preparing many batches in one go.
_JOB_BATCHES = 32


class Request(NamedTuple):
    """Fill `target`, the bytes of a row-major tensor in the stored dtype, with `layout` of `tensor`."""

    tensor: TensorInfo
    layout: Layout
    target: memoryview


class Source:
    """Safe to use from several threads. It holds no file open."""

    def __init__(self, store: Store, catalogue: Catalogue) -> None:
        self.store = store
        self.catalogue = catalogue
        self.url = store.url()
        """Its folder, or its file if it is just one."""
        self.bytes_read = 0
        self.threads = _MAX_THREADS if store.remote else min(cores(), _MAX_THREADS)
        self._files: dict[str, DataFile] = {}
        self._lock = threading.Lock()
        self._spare: list[memoryview] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_spare": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def read(
        self, requests: Iterable[Request], meter: Meter | None = None, memory: int | None = None
    ) -> None:
        """Fill the targets, reading only the blocks that they need. Padding becomes zero."""
        self.run(self.plan(requests), meter, memory)

    def stream(self, tensor: TensorInfo, layout: Layout | None, window_bytes: int) -> Iterator[memoryview]:
        """The bytes of `layout` (by default the whole tensor) in windows. Each is valid until the next."""
        layout = layout or whole_layout(tensor.shape)
        itemsize = tensor.dtype.itemsize
        step = window_bytes // itemsize
        with self.borrowed(min(step, layout._numel) * itemsize) as buffer:
            for start in range(0, layout._numel, step):
                part = window(layout, start, min(start + step, layout._numel))
                target = buffer[: part._numel * itemsize]
                self.read([Request(tensor, part, target)], memory=window_bytes)
                yield target

    def plan(self, requests: Iterable[Request]) -> list[Read]:
        """The reads that serve `requests`. This opens the files that they need, and zeroes padding."""
        needs: list[tuple[Request, Piece, tuple[Copy, ...]]] = []
        for request in requests:
            tensor, layout, target = request
            plan = tensor.placement.plan(layout)
            if plan.missing:
                raise self.incomplete(tensor)
            if layout._real < layout._numel:
                zero(target)
            needs += [(request, tensor.pieces[index], copies) for index, copies in plan.copies.items()]
        self.open_files(piece.file for _, piece, _ in needs if piece.offset is None)
        return [
            self.plan_entry(self.locate(tensor, piece), copies, target)
            for (tensor, _, target), piece, copies in needs
        ]

    def check_backed(self, tensor: TensorInfo, layout: Layout) -> None:
        """Hold the manifest's word on a tensor's size against its files, before memory is spent on it."""
        pieces = [tensor.pieces[index] for index in tensor.placement.plan(layout).copies]
        self.open_files(piece.file for piece in pieces if piece.offset is None)
        for piece in pieces:
            self.locate(tensor, piece)

    def incomplete(self, tensor: TensorInfo) -> MismatchError:
        return MismatchError(
            f"{self.store.url()} holds one node's part of a checkpoint, and lacks some of {tensor.name}; "
            "load it on the nodes and the mesh that saved it"
        )

    @staticmethod
    def plan_entry(extent: Extent, copies: tuple[Copy, ...], target: memoryview) -> Read:
        nbytes = None if extent.hashes is None else extent.nbytes
        return Read(extent, block_steps(copies, extent.itemsize, extent.block_size, nbytes), target)

    def run(self, reads: Sequence[Read], meter: Meter | None = None, memory: int | None = None) -> None:
        """Carry out `reads`, with no more than `memory` bytes of buffers if that is given."""
        most, gap = (_REMOTE_BATCH, _REMOTE_GAP) if self.store.remote else (_LOCAL_BATCH, 0)
        threads = self.threads
        if memory is not None:  # the caller streams, and has threads of its own
            threads = max(min(threads, memory // _LOCAL_BATCH), 1) if self.store.remote else 1
            most = min(most, memory // threads)

        total = sum([step.stop - step.start for read in reads for step in read.steps])
        per_job = 1 if self.store.remote else max(min(total // (2 * threads * most), _JOB_BATCHES), 1)
        merged = batches(reads, most, gap)
        jobs = iter(lambda: list(itertools.islice(merged, per_job)), [])
        with self.store.for_many_reads() as store:
            run_all(partial(self._run_job, store, meter), jobs, threads)

    def _run_job(self, store: Store, meter: Meter | None, job: list[Batch]) -> None:
        with self.borrowed(max(map(scratch_bytes, job))) as scratch:
            for batch, (everything, per_step) in [(batch, buffers_for(batch, scratch)) for batch in job]:
                read_fully(store, batch.file, batch.start, everything, batch.stop - batch.start)
                deliver(store, batch.items, per_step)
        nbytes = sum([batch.stop - batch.start for batch in job])
        self._count(nbytes)
        if meter is not None:
            meter.advance(nbytes)

    def fetch(self, file: str, offset: int, buffers: list[memoryview], nbytes: int) -> None:
        """Read bytes without checking them."""
        read_fully(self.store, file, offset, buffers, nbytes)
        self._count(nbytes)

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self.bytes_read += nbytes

    @contextmanager
    def borrowed(self, nbytes: int) -> Iterator[memoryview]:
        """A buffer of at least `nbytes`. They are reused: touching a fresh page costs more than a copy."""
        if not nbytes:
            yield memoryview(b"")
            return
        with self._lock:
            fitting = next((index for index, spare in enumerate(self._spare) if len(spare) >= nbytes), 0)
            buffer = self._spare.pop(fitting) if self._spare else memoryview(b"")
        if len(buffer) < nbytes:
            buffer = memoryview(bytearray(nbytes))
        yield buffer
        with self._lock:
            bisect.insort(self._spare, buffer, key=len)

    def open_files(self, paths: Iterable[str]) -> None:
        unopened = sorted(path for path in set(paths) - self._files.keys() if path in self.catalogue.files)
        run_all(self.data_file, unopened, self.threads if self.store.remote else 1)

    def data_file(self, path: str) -> DataFile:
        file = self._files.get(path)
        if file is None:
            record = self.catalogue.files[path]
            file = self._files[path] = read_data_file(self.store, path, record, self.catalogue.block_size)
            self._count(record.header_size + record.table_size)
        return file

    def forget(self, path: str) -> None:
        """Free the header of a file that is done with."""
        self._files.pop(path, None)

    def locate(self, tensor: TensorInfo, piece: Piece) -> Extent:
        if piece.offset is not None:
            itemsize = tensor.dtype.itemsize
            nbytes = piece.layout._numel * itemsize
            return Extent(
                piece.file, tensor.name, piece.offset, nbytes, itemsize, self.catalogue.block_size, None
            )
        key, header = piece_key(tensor.name, piece.part), self.data_file(piece.file).header
        try:
            return self.extent(piece.file, key, header.piece(key, tensor.dtype, piece.layout))
        except DamagedError as error:
            raise damaged(self.store.url(piece.file), str(error)) from None

    def extent(self, path: str, key: str, span: Span) -> Extent:
        """An entry of a data file."""
        (header, table), block = self.data_file(path), self.catalogue.block_size
        first, nbytes = header.first_block[key], span.stop - span.start
        hashes = table[first * HASH_BYTES : (first - (-nbytes // block)) * HASH_BYTES]
        return Extent(path, key, span.start, nbytes, span.dtype.itemsize, block, hashes)

    def blob(self, blob: Blob) -> bytes:
        """The bytes of an attached file, or of a value that lies in a data file."""
        if blob.data is not None:
            return blob.data
        if blob.key is None:
            try:
                return self.store.read(blob.file, MAX_BLOB_BYTES)
            except NotFoundError:
                raise damaged(self.store.url(blob.file), "it is missing") from None
        extent = self._blob_extent(blob.file, blob.key)
        data = memoryview(bytearray(extent.nbytes))
        if extent.nbytes:
            self.run([self.plan_entry(extent, (Copy((extent.nbytes,), 0, (1,), 0, (1,)),), data)])
        return bytes(data)

    def blob_size(self, blob: Blob) -> int:
        if blob.data is not None:
            return len(blob.data)
        if blob.key is not None:
            return self._blob_extent(blob.file, blob.key).nbytes
        size = self.store.size(blob.file)
        if size is None:
            raise damaged(self.store.url(blob.file), "it is missing")
        return size

    def _blob_extent(self, path: str, key: str) -> Extent:
        header = self.data_file(path).header
        with blame(self.store.url(path)):
            return self.extent(path, key, header.blob(key))

    def tree(self, value: InlineValue | Blob) -> Json:
        """A value as it is encoded."""
        if isinstance(value, InlineValue):
            return value.tree
        data = self.blob(value)
        with blame(self._home(value)):
            return strict_json.loads(data)

    def decode(self, value: Value, name: str, *, torch_types: bool = True) -> Any:
        """A value as a Python object. A per-rank value is a dict from coordinates to such objects."""
        if isinstance(value, InlineValue | Blob):
            tree = self.tree(value)
            with blame(self._home(value)):
                return decode_value(tree, torch_types=torch_types)
        if isinstance(value, PerRankValue):
            return self._decode_all(value, name, torch_types)
        raise UsageError(f"the value {name} cannot be read: {value.reason}; leave it out")

    def _decode_all(self, value: PerRankValue, name: str, torch_types: bool) -> dict[tuple[int, ...], Any]:
        self.open_files(item[0].file for item in value.items if item is not None)
        return {
            tuple(unravel(value.axes, place).values()): self.decode(item[0], name, torch_types=torch_types)
            for place, item in enumerate(value.items)
            if item is not None
        }

    def _home(self, value: InlineValue | Blob) -> str:
        if isinstance(value, Blob):
            return self.store.url(value.file)
        return self.store.url(MANIFEST if self.catalogue.save_id else "")
