"""Reads and writes single files of a run folder. Any of them may vanish at any moment."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from shardfmt.engine.read.headers import read_head, read_manifest, read_manifest_bytes, run_of_shared
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, NotFoundError, StorageError, TooNewError
from shardfmt.format.catalogue import Catalogue
from shardfmt.format.manifest import MANIFEST, decode_manifest
from shardfmt.format.strict_json import reading_file
from shardfmt.runs.names import RECORD_ENDING, parse_folder
from shardfmt.runs.records import MAX_RECORD_BYTES, BaseUse, StepInfo, decode_step_info
from shardfmt.runs.thinning import optimizer_files
from shardfmt.storage import Listing, Store

T = TypeVar("T")

_CHECKSUM_BYTES = 32  # reaches past the checksum with which a manifest or record begins

_REMOTE_THREADS = 16  # the requests are small, so their latency is all that counts
_WRITE_ATTEMPTS = 3


class CachedStep(NamedTuple):
    """What a manifest said when it was last read whole."""

    checksum: bytes
    info: StepInfo
    validated: bool


StepCache = dict[str, CachedStep]


def read_each(store: Store, read: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    """The result of `read` for each name. On an object store, the reads run side by side."""
    threads = _REMOTE_THREADS if store.remote else 1
    return dict(run_all(lambda name: (name, read(name)), names, threads))


def read_record(run: Store, path: str, decode: Callable[[bytes], T]) -> T:
    data = run.read(path, MAX_RECORD_BYTES)
    with reading_file(run.url(path)):
        return decode(data)


def record_names(listing: Listing, is_valid: Callable[[str], bool], ending: str = RECORD_ENDING) -> list[str]:
    """The names, without `ending`, of the listed files that have it and are valid."""
    names = [file.removesuffix(ending) for file in listing.files if file.endswith(ending)]
    return list(filter(is_valid, names))


def read_records(
    run: Store, names: Iterable[str], path_of: Callable[[str], str], decode: Callable[[bytes], T]
) -> dict[str, T | None]:
    """Each record by its name, with None for a damaged one. Those that have vanished are left out."""

    def read(name: str) -> list[T | None]:
        try:
            return [read_record(run, path_of(name), decode)]
        except NotFoundError:
            return []
        except DamagedError:
            return [None]

    return {name: found[0] for name, found in read_each(run, read, names).items() if found}


def undamaged(records: dict[str, T | None]) -> dict[str, T]:
    return {name: record for name, record in records.items() if record is not None}


def write_record(run: Store, path: str, data: bytes, *, overwrite: bool = True) -> None:
    """Publish a small file, and try again if another process tidies its draft or its empty folder away."""
    for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
        try:
            run.publish(path, [data], len(data), overwrite=overwrite)
            return
        except StorageError as error:
            if not attempts_left or not isinstance(error.__cause__, FileNotFoundError):
                raise


def read_step(run: Store, folder: str, *, validate: bool, cache: StepCache | None = None) -> StepInfo | None:
    """What the manifest of a step folder says, or None if the folder has none.

    Args:
        validate: Check the whole manifest, and not only its checksum and its place in the run.
        cache: Spares reading a manifest again that still begins with the same checksum.
    """
    path = f"{folder}/{MANIFEST}"
    known = (cache or {}).get(folder)
    if known is not None and validate and not known.validated:
        known = None
    try:
        if known is not None and read_head(run, path, _CHECKSUM_BYTES) == known.checksum:
            return known.info
        data = read_manifest_bytes(run.child(folder))
        with reading_file(run.url(path)):
            info = decode_step_info(data, folder)
    except NotFoundError:
        return None
    except DamagedError as error:
        return StepInfo(parse_folder(folder)[0], damage=str(error))
    if validate:
        info = _validated(info, data, run.url(path))
    if cache is not None:
        cache[folder] = CachedStep(data[:_CHECKSUM_BYTES], info, validate)
    return info


def shared_files(catalogue: Catalogue) -> dict[str, dict[str, int]]:
    """The size of each shared file that a checkpoint lists, by its path, grouped by its folder."""
    folders: dict[str, dict[str, int]] = {}
    for path, file in catalogue.files.items():
        if file.shared:
            folders.setdefault(path.rpartition("/")[0], {})[path] = file.size
    return folders


def absent_files(checkpoint: Store) -> list[str]:
    """The URLs of the files that a checkpoint lists, and that are missing or have the wrong size."""
    catalogue = read_manifest(checkpoint)
    sizes = checkpoint.walk()
    own = {path: file.size for path, file in catalogue.files.items() if not file.shared}
    absent = [checkpoint.url(path) for path, size in own.items() if sizes.get(path) != size]
    for folder, listed in shared_files(catalogue).items():
        run = run_of_shared(checkpoint, folder)
        sizes = {f"{folder}/{name}": size for name, size in run.walk(folder).items()}
        absent += [run.url(path) for path, size in listed.items() if sizes.get(path) != size]
    return absent


def is_whole(checkpoint: Store) -> bool:
    """Whether a checkpoint has its manifest, and each file at its size. No checksum of data is read."""
    try:
        return not absent_files(checkpoint)
    except (NotFoundError, DamagedError):
        return False


def _validated(info: StepInfo, manifest: bytes, url: str) -> StepInfo:
    try:
        with reading_file(url):
            catalogue = decode_manifest(manifest)
    except DamagedError as error:
        return info._replace(damage=str(error))
    except TooNewError as error:  # an unknown dtype or checksum, which leaves its place in the run readable
        return info._replace(too_new=str(error))
    return info._replace(
        logical_bytes=sum(tensor.nbytes for tensor in catalogue.tensors.values()),
        optimizer=optimizer_files(catalogue),
        bases={folder: BaseUse.of(sizes) for folder, sizes in shared_files(catalogue).items()},
    )
