"""An open checkpoint of any format: its catalogue, and the means to read what that lists."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from shardfmt.engine.progress import Meter
from shardfmt.engine.read.blocks import BlockRead, plan_block_reads, zero
from shardfmt.engine.read.coded import plan_coded_reads
from shardfmt.engine.read.extents import Coding, EntryRead, Extent
from shardfmt.engine.read.fetcher import Fetcher, OpenStores
from shardfmt.engine.read.headers import DataFile, read_data_file, read_fully, run_of_shared
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, MismatchError, NotFoundError, UnsupportedError
from shardfmt.format import strict_json
from shardfmt.format.catalogue import Blob, Catalogue, InlineValue, PerRankValue, PieceInfo, TensorInfo, Value
from shardfmt.format.data_header import HASH_BYTES, StoredEntry, piece_key
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.strict_json import Json, damaged, reading_file
from shardfmt.format.values import decode_value
from shardfmt.layout import Copy, Layout
from shardfmt.layout.layout import whole_layout, window
from shardfmt.layout.mesh import unravel
from shardfmt.storage import Store


class Request(NamedTuple):
    """Fill `target`, the bytes of a row-major tensor in the stored dtype, with `layout` of `tensor`."""

    tensor: TensorInfo
    layout: Layout
    target: memoryview


@dataclass(slots=True)
class _PieceNeed:
    """What every request for the same layout of tensors that are divided alike takes from one piece."""

    piece: PieceInfo
    copies: tuple[Copy, ...]
    blocks: list[BlockRead] | None = None
    """The reads of a plain entry, once one such request has planned them."""


class Source:
    """An open checkpoint. It is safe to use from several threads, and holds no file open between calls.

    Every read of a tensor passes through `locate`. A format whose bytes are found in another way overrides
    that one method.
    """

    def __init__(self, store: Store, catalogue: Catalogue) -> None:
        self.store = store
        self.catalogue = catalogue
        self.url = store.url()
        """Its folder, or its file if it is just one."""
        self.why_gone: Callable[[], str | None] | None = None
        """Says why the checkpoint is no longer there, or returns None while it is."""
        self._fetcher = Fetcher(store.remote)
        self._files: dict[str, DataFile] = {}
        self._runs: dict[str, Store] = {}

    @property
    def threads(self) -> int:
        """How many reads are worth having under way at once."""
        return self._fetcher.threads

    @property
    def bytes_read(self) -> int:
        return self._fetcher.bytes_read

    def view(self, catalogue: Catalogue) -> Self:
        """The same files under another catalogue. Both share their headers and their count of bytes."""
        view = copy.copy(self)
        view.catalogue = catalogue
        return view

    @contextmanager
    def gone_is_not_damage(self) -> Iterator[None]:
        """Raise `NotFoundError` for what looks like damage, if the checkpoint was pruned or replaced."""
        try:
            yield
        except DamagedError:
            if self.why_gone is not None and (reason := self.why_gone()):
                raise NotFoundError(reason) from None
            raise

    def read(
        self, requests: Iterable[Request], meter: Meter | None = None, memory: int | None = None
    ) -> None:
        """Fill the targets, reading only the blocks that they need. Padding becomes zero."""
        self.run(self.plan(requests), meter, memory)

    def read_on_this_thread(self, requests: Iterable[Request], stores: OpenStores, meter: Meter) -> None:
        """Like `read`, for a caller that spreads its work over threads by itself."""
        reads = self.plan(requests)
        with self.gone_is_not_damage():
            self._fetcher.run_on_this_thread(reads, stores, meter)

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

    def plan(self, requests: Iterable[Request]) -> list[EntryRead]:
        """Plan the reads that serve `requests`. This opens the files that they need, and zeroes padding."""
        listed = list(requests)
        by_kind: dict[tuple[object, ...], list[_PieceNeed]] = {}
        all_needs = []
        for tensor, layout, target in listed:
            kind = (tensor.placement, tensor.dtype, id(layout))
            if kind not in by_kind:
                by_kind[kind] = self._needs(tensor, layout)
            all_needs.append(by_kind[kind])
            if layout._real < layout._numel:
                zero(target)
        self.open_files({need.piece.file for needs in by_kind.values() for need in needs})

        reads = []
        for (tensor, _, target), needs in zip(listed, all_needs, strict=True):
            for need in needs:
                extent = self.locate(tensor, need.piece)
                if extent.coding is not None:
                    reads += plan_coded_reads(extent, extent.coding, need.copies, target)
                    continue
                if need.blocks is None:
                    need.blocks = _plan_plain_reads(extent, need.copies)
                reads.append(EntryRead(extent, need.blocks, target))
        return reads

    def _needs(self, tensor: TensorInfo, layout: Layout) -> list[_PieceNeed]:
        plan = tensor.placement.plan(layout)
        if plan.missing:
            raise self.incomplete(tensor)
        pieces = tensor.pieces
        return [_PieceNeed(pieces[index], copies) for index, copies in plan.copies.items()]

    def check_backed(self, tensor: TensorInfo, layout: Layout) -> None:
        """Check that the files hold what the manifest claims for a tensor, before memory is spent on it."""
        pieces = self.pieces_for(tensor, layout)
        self.open_files(piece.file for piece in pieces)
        for piece in pieces:
            self.locate(tensor, piece)

    @staticmethod
    def pieces_for(tensor: TensorInfo, layout: Layout) -> list[PieceInfo]:
        """The pieces that hold some of `layout`."""
        return [tensor.pieces[index] for index in tensor.placement.plan(layout).copies]

    def incomplete(self, tensor: TensorInfo) -> MismatchError:
        """The error for a tensor of which this folder has only a part."""
        return MismatchError(
            f"{self.store.url()} holds one node's part of a checkpoint, and lacks some of {tensor.name}; "
            "load it on the nodes and the mesh that saved it"
        )

    @staticmethod
    def _plan_entry(extent: Extent, copies: tuple[Copy, ...], target: memoryview) -> list[EntryRead]:
        """Plan the block reads that carry out `copies` from one entry."""
        if extent.coding is not None:
            return plan_coded_reads(extent, extent.coding, copies, target)
        return [EntryRead(extent, _plan_plain_reads(extent, copies), target)]

    def stream_entries(
        self, extents: Iterable[Extent], window_bytes: int, meter: Meter | None = None
    ) -> Iterator[memoryview]:
        """The checked bytes of whole entries, padding included, cut at multiples of `window_bytes` in each.

        Small entries are read together. Each part is valid until the next.
        """
        with self.borrowed(window_bytes) as buffer:
            for window_parts in _in_windows(extents, window_bytes):
                reads, targets, used = [], [], 0
                for extent, start, length in window_parts:
                    targets.append(buffer[used : used + length])
                    copy = Copy((length,), start, (1,), 0, (1,))
                    reads += self._plan_entry(replace(extent, itemsize=1), (copy,), targets[-1])
                    used += length
                self.run(reads, meter, window_bytes)
                yield from targets

    def run(self, reads: Sequence[EntryRead], meter: Meter | None = None, memory: int | None = None) -> None:
        """Carry out `reads`, with no more than `memory` bytes of buffers if that is given."""
        with self.gone_is_not_damage():
            self._fetcher.run(reads, meter, memory)

    def fetch(self, file: str, offset: int, buffers: list[memoryview], nbytes: int) -> None:
        """Read bytes without checking them."""
        with self.gone_is_not_damage():
            read_fully(self.store_of(file), file, offset, buffers, nbytes)
        self._fetcher.count(nbytes)

    def borrowed(self, nbytes: int) -> AbstractContextManager[memoryview]:
        """Lend a reused buffer of at least `nbytes`."""
        return self._fetcher.borrowed(nbytes)

    def store_of(self, path: str) -> Store:
        """The folder that the path of a file starts from."""
        record = self.catalogue.files.get(path)
        if record is None or not record.shared:
            return self.store
        folder = path.rpartition("/")[0]
        if folder not in self._runs:  # always the same object, so that reads from one file are merged
            self._runs.setdefault(folder, run_of_shared(self.store, folder))
        return self._runs[folder]

    def url_of(self, path: str) -> str:
        return self.store_of(path).url(path)

    def open_files(self, paths: Iterable[str]) -> None:
        """Read the headers of those `paths` that are data files of ours: side by side, in a bucket."""
        records = self.catalogue.files
        needed = {path for path in paths if path in records}
        needed |= {base for path in needed if (base := records[path].base) is not None}
        unopened = needed - self._files.keys()
        run_all(self.data_file, sorted(unopened), self.threads if self.store.remote else 1)

    def data_file(self, path: str) -> DataFile:
        """The header and the hashes of a data file, which are read once."""
        file = self._files.get(path)
        if file is None:
            record = self.catalogue.files[path]
            with self.gone_is_not_damage():
                file = read_data_file(self.store_of(path), path, record, self.catalogue.block_size)
            self._files[path] = file
            self._fetcher.count(record.header_size + record.table_size)
        return file

    def forget(self, path: str) -> None:
        """Free the header of a file that is done with."""
        self._files.pop(path, None)
        if path in self.catalogue.files and (base := self.catalogue.files[path].base) is not None:
            self._files.pop(base, None)

    def locate(self, tensor: TensorInfo, piece: PieceInfo) -> Extent:
        """Find the bytes of one piece: at the offset that a foreign format gives, or through our header."""
        if piece.offset is not None:
            return self._foreign_extent(tensor, piece, piece.offset)
        key = piece_key(piece.stored_name or tensor.stored_name or tensor.name, piece.part)
        header = self.data_file(piece.file).header
        try:
            span = header.piece(key, tensor.dtype, piece.layout)
        except DamagedError as error:
            raise damaged(self.url_of(piece.file), str(error)) from None
        return self.extent(piece.file, key, span)

    def _foreign_extent(self, tensor: TensorInfo, piece: PieceInfo, offset: int) -> Extent:
        itemsize = (piece.stored_dtype or tensor.dtype).itemsize
        return Extent(
            self.store,
            piece.file,
            tensor.name,
            offset,
            piece.layout._numel * itemsize,
            itemsize,
            self.catalogue.block_size,
            rounds_to=tensor.dtype if piece.stored_dtype else None,
        )

    def extent(self, path: str, key: str, span: StoredEntry) -> Extent:
        """The extent of an entry in a data file of ours."""
        _, table, coded = self.data_file(path)
        hashes = table[span.first_block * HASH_BYTES : span.end_block * HASH_BYTES]
        nbytes, itemsize = span.stop - span.start, span.dtype.itemsize
        block_size = self.catalogue.block_size
        extent = Extent(self.store_of(path), path, key, span.start, nbytes, itemsize, block_size, hashes)
        if coded is not None:
            extent.offset = coded.offsets[span.first_block]
            extent.coding = Coding(coded, span.first_block, itemsize, self._base_extent(path, key, span))
        return extent

    def _base_extent(self, path: str, key: str, span: StoredEntry) -> Extent | None:
        """The entry that an entry's deltas apply to: that of the same key, dtype and size in the base."""
        base = self.catalogue.files[path].base
        if base is None:
            return None
        found = self.data_file(base).header.spans.get(key)
        if (
            found is None
            or found.dtype is not span.dtype
            or found.stop - found.start != span.stop - span.start
        ):
            return None
        return self.extent(base, key, found)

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
            self.run(self._plan_entry(extent, (Copy((extent.nbytes,), 0, (1,), 0, (1,)),), data))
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
        with reading_file(self.url_of(path)):
            return self.extent(path, key, header.blob(key))

    def tree(self, value: InlineValue | Blob) -> Json:
        """A value as it is encoded."""
        if isinstance(value, InlineValue):
            return value.tree
        data = self.blob(value)
        with reading_file(self._file_of(value)):
            return strict_json.loads(data)

    def decode(self, value: Value, name: str, *, torch_types: bool = True) -> Any:
        """A value as a Python object. A per-rank value is a dict from coordinates to such objects."""
        if isinstance(value, InlineValue | Blob):
            tree = self.tree(value)
            with reading_file(self._file_of(value)):
                return decode_value(tree, torch_types=torch_types)
        if isinstance(value, PerRankValue):
            return self._decode_all(value, name, torch_types)
        if value.damaged:
            raise DamagedError(value.reason)
        raise UnsupportedError(f"the value {name} cannot be read: {value.reason}; leave it out")

    def _decode_all(self, value: PerRankValue, name: str, torch_types: bool) -> dict[tuple[int, ...], Any]:
        self.open_files(item[0].file for item in value.items if item is not None)
        return {
            tuple(unravel(value.axes, place).values()): self.decode(item[0], name, torch_types=torch_types)
            for place, item in enumerate(value.items)
            if item is not None
        }

    def _file_of(self, value: InlineValue | Blob) -> str:
        """The file that an error in `value` is blamed on."""
        if isinstance(value, Blob):
            return self.url_of(value.file)
        return self.store.url(MANIFEST if self.catalogue.save_id else "")


def _plan_plain_reads(extent: Extent, copies: tuple[Copy, ...]) -> list[BlockRead]:
    hashed_bytes = None if extent.hashes is None else extent.nbytes
    in_place = extent.rounds_to is None
    return plan_block_reads(copies, extent.itemsize, extent.block_size, hashed_bytes, in_place)


def _in_windows(extents: Iterable[Extent], window_bytes: int) -> Iterator[list[tuple[Extent, int, int]]]:
    """Pack entries into windows. Each part is an entry, where in it the part starts, and its length."""
    parts: list[tuple[Extent, int, int]] = []
    used = 0
    for extent in extents:
        for start in range(0, extent.nbytes, window_bytes):
            length = min(window_bytes, extent.nbytes - start)
            if used + length > window_bytes:
                yield parts
                parts, used = [], 0
            parts.append((extent, start, length))
            used += length
    if parts:
        yield parts
