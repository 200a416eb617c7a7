"""Checks a file of another program's, by its kind. Only those from `torch.save` have checksums."""

from collections.abc import Iterator, Sequence

from shardfmt.engine.offline.job import Job
from shardfmt.engine.read.headers import read_range
from shardfmt.engine.read.source import Source
from shardfmt.errors import list_some
from shardfmt.format.catalogue import PieceInfo, TensorInfo
from shardfmt.format.strict_json import damaged
from shardfmt.interop.foreign_runs import meant_format
from shardfmt.interop.formats import first_match
from shardfmt.interop.single_file.read import HEAD_BYTES, starts_as_safetensors
from shardfmt.interop.torch_save.zip import ZIP_MAGIC, Archive
from shardfmt.storage import Listing, Store
from shardfmt.storage.local import LocalStore


def check_foreign(
    job: Job, source: Source, path: str, pieces: Sequence[tuple[TensorInfo, PieceInfo]]
) -> bool:
    """Read the tensors in the file `path`, in which `pieces` lie. Returns whether CRCs vouch for them all."""
    store = source.store
    if path in source.catalogue.archives:
        for tensor, piece in pieces:
            tensor.placement.plan(piece.layout)  # this checks the chunk's header against DCP's metadata
        ranges = source.catalogue.archives[path]
        vouched = [_check_archive(job, source, Archive(store, path, *place)) for place in ranges]
        return all(vouched)
    size = store.size(path)
    if size is None:
        raise damaged(store.url(path), "it is missing")
    if size < len(ZIP_MAGIC) and path.endswith(".bin"):  # one that is carried along without being opened
        raise damaged(store.url(path), "it is cut short")
    head = read_range(store, path, 0, min(size, HEAD_BYTES))
    if starts_as_safetensors(head):
        check_with_library(store, path)
    elif head.startswith(ZIP_MAGIC):
        return _check_archive(job, source, Archive(store, path))
    for tensor, piece in pieces:
        for chunk in source.stream(tensor, piece.layout, job.budget.window):
            job.meter.advance(len(chunk))
    return False


def notices_of_loss(source: Source) -> Iterator[str]:
    """Say which files a folder may have lost. No other program lists all that it has saved."""
    store = source.store
    if source.url != store.url():
        return  # it is one file
    listing = store.list()
    listing = Listing(listing.files, [folder for folder in listing.folders if any(store.list(folder))])
    format = meant_format(store.split()[1], listing)
    if format is None:
        return
    if absent := [name for name, pattern in format.usual.items() if not first_match(pattern, listing)]:
        yield f"usual in such a checkpoint, but never saved or lost: {list_some(absent)}"
    if format.unrecorded:
        yield f"nothing lists the saved files, so the loss of these would not show: {format.unrecorded}"


def check_with_library(store: Store, path: str) -> None:
    """Have the safetensors library open a local file, as the programs that use the file will."""
    if not isinstance(store, LocalStore):
        return
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(store.url(path), framework="numpy"):
            pass
    except SafetensorError as error:
        if "unknown variant" not in str(error):  # a dtype that is newer than the library is no damage
            raise damaged(store.url(path), f"the safetensors library refuses it ({error})") from None
    except OSError:
        pass  # the library maps the file, which some mounts refuse. Our own reads report a real failure


def _check_archive(job: Job, source: Source, archive: Archive) -> bool:
    """Check each record that holds tensors against its CRC. Returns whether they all have one."""

    def chunks(name: str) -> Iterator[memoryview]:
        start, size = archive.locate(name)
        with source.borrowed(min(size, job.budget.window)) as buffer:
            for done in range(0, size, job.budget.window):
                chunk = buffer[: min(size - done, job.budget.window)]
                source.fetch(archive.path, start + done, [chunk], len(chunk))
                job.meter.advance(len(chunk))
                yield chunk

    vouched = [archive.check(name, chunks(name)) for name in archive.records if name.startswith("data/")]
    return all(vouched)
