"""Finds out what a location holds, and opens it."""

from functools import partial

from shardfmt.engine.read.headers import read_manifest_bytes
from shardfmt.engine.read.source import Source
from shardfmt.engine.write.commit import is_data_folder
from shardfmt.errors import DamagedError, NotFoundError, UnsupportedError, UsageError, list_some
from shardfmt.format.catalogue import UnreadableValue
from shardfmt.format.manifest import MANIFEST, decode_manifest, is_manifest
from shardfmt.format.names import RUN_FILE
from shardfmt.format.strict_json import reading_file
from shardfmt.format.versions import FORMAT
from shardfmt.interop.accounting import account, note_unread, used_files
from shardfmt.interop.foreign_runs import foreign_steps, newest_step, pointed_step
from shardfmt.interop.formats import FORMATS, RUN_POINTERS
from shardfmt.interop.hf.files import INDEX
from shardfmt.runs.readers import is_thinned, open_latest, why_gone
from shardfmt.runs.scan import is_run
from shardfmt.storage import Listing, Location, Store, open_store

_RUN_LEVELS = 2  # a step may itself be a run, as when Lightning saves through DeepSpeed
# Each of these stands for its folder.
_ENTRY_FILES = (MANIFEST, ".metadata", "checkpoint_metadata.json", "model_index.json", *RUN_POINTERS)


def open_source(location: Location) -> Source:
    """The checkpoint at `location`, or the latest one of the run there. Its `store` is its folder."""
    return _open(open_store(location), _RUN_LEVELS)


def open_accounted(location: Location) -> Source:
    """Like `open_source`, with the further reads that it takes to name all that cannot be carried over."""
    source = open_source(location)
    catalogue = source.catalogue
    if catalogue.save_id:
        known = {MANIFEST, *used_files(catalogue), *catalogue.attachments}  # trainers leave copies of those
        listing = source.store.list()
        own_folders = {path.partition("/")[0] for path in known}
        if remains := [name for name in listing.folders if is_data_folder(name) and name not in own_folders]:
            catalogue.notices.append(
                f"{list_some(remains)}: data of a save that was killed or is still running"
            )
        note_unread(catalogue, source.store, listing, {*known, *remains})
    if catalogue.archives:
        from shardfmt.interop.dcp.read import mark_unsupported

        mark_unsupported(source)
    return source


def open_whole(location: Location, *, weights_only: bool = False) -> Source:
    """Open a checkpoint that is to be written elsewhere, and refuse one that would give a false whole.

    With `weights_only`, a damaged file that holds no weights, such as a trainer's optimizer, is no obstacle.
    """
    source = open_accounted(location)
    if source.catalogue.shard_of:
        raise UsageError(f"{source.url} is not a whole checkpoint: {source.catalogue.shard_of}")
    faults = damaged_parts(source)
    if faults and not weights_only:
        raise DamagedError(f"{faults[0]} Its weights alone can still be loaded and exported.")
    return source


def damaged_parts(source: Source) -> list[str]:
    """What is wrong with the files that a reader has stepped over, so that the rest could be opened."""
    values = source.catalogue.values.values()
    return [value.reason for value in values if isinstance(value, UnreadableValue) and value.damaged]


def open_own(store: Store) -> Source | None:
    """The shardfmt checkpoint in a folder, or None if there is none."""
    try:
        data = read_manifest_bytes(store)
    except NotFoundError:
        return None
    # Beside our data, even a manifest that is damaged beyond recognition is ours.
    if not is_manifest(data) and not any(map(is_data_folder, store.list().folders)):
        return None
    with reading_file(store.url(MANIFEST)):
        source = Source(store, decode_manifest(data))
    source.why_gone = partial(why_gone, store, source.catalogue.save_id, is_thinned(source.catalogue.run))
    return source


def _open(store: Store, run_levels: int) -> Source:
    """`run_levels` limits how often a folder stands for one inside it: links could lead in a circle."""
    return open_own(store) or _open_foreign(store, run_levels)


def _open_foreign(store: Store, run_levels: int) -> Source:
    from shardfmt.engine.offline.folder import UNFINISHED, is_unfinished

    listing = store.list()
    if not any(listing):
        return _open_file(store)
    if is_unfinished(store, listing):
        raise NotFoundError(
            f"{store.url()} holds unfinished output, as {UNFINISHED} tells: its job is still running, or was "
            "killed and must be run again"
        )
    if run_levels and is_run(store, listing):
        # A torchtitan run names its steps as ours do, and may have gone on in DCP's format.
        step = None if RUN_FILE in listing.files else newest_step(store, listing)[0]
        if step is None or step.format == FORMAT:
            return open_latest(store, open_own)
    for format in FORMATS:
        pointers = [pointer for pointer in format.pointers if pointer in listing.files]
        if run_levels and pointers:
            return _open(store.child(pointed_step(store, listing, pointers[0])), run_levels - 1)
        if format.marker_in(listing):
            source = format.open_folder(store, listing)
            source.why_gone = partial(_why_folder_gone, store)
            account(source, listing)
            return source
    if not run_levels:
        raise _nothing_in(store, listing)
    return _open_newest(store, listing, run_levels - 1)


def _why_folder_gone(store: Store) -> str | None:
    """Other trainers delete their old steps too, and that is no damage."""
    if any(store.list()):
        return None
    return f"{store.url()} is gone: it was deleted while it was read. Open another checkpoint"


def _open_newest(store: Store, listing: Listing, run_levels: int) -> Source:
    step, unfinished = newest_step(store, listing)
    if step is None:
        raise _nothing_in(store, listing)
    source = _open(store.child(step.path), run_levels)
    if pointer := next(
        (each.pointers[0] for each in FORMATS if each.name == step.format and each.pointers), None
    ):
        source.catalogue.notices.append(
            f"the run has no file {pointer!r}, so {step.path} is taken as the latest step"
        )
    if unfinished:
        source.catalogue.notices.append(
            f"{step.path} is taken as the latest step; passed over as unfinished: {list_some(unfinished)}"
        )
    return source


def foreign_contents(listing: Listing) -> str | None:
    """What a folder with this listing opens as, unless that is nothing or ours."""
    if MANIFEST in listing.files or RUN_FILE in listing.files:
        return None
    for format in FORMATS:
        if any(pointer in listing.files for pointer in format.pointers):
            return f"a {format.name} run"
        if marker := format.marker_in(listing):
            return format.title.format(marker)
    return None


def _open_file(location: Store) -> Source:
    store, name = location.split()
    size = store.size(name) if name else None
    if size is None:
        raise NotFoundError(f"{location.url()} holds no checkpoint: it does not exist, or is empty")
    if name in RUN_POINTERS:  # a run may have two, for two forms of its latest step
        return _open_pointed(store, name)
    if name in _ENTRY_FILES:
        return open_source(store)
    if INDEX.fullmatch(name):
        from shardfmt.interop.hf.read import open_hf

        listing = store.list()
        source = open_hf(store, listing, name)
        source.catalogue.read_files.add(name)
        account(source, listing)
        return source
    if name.endswith(".distcp"):
        raise UsageError(f"{location.url()} is one shard of a DCP checkpoint; name its folder")
    from shardfmt.interop.single_file.read import open_file

    source = open_file(store, name, size)
    source.url = location.url()
    _mark_shard(source, name)
    account(source, None)
    return source


def _open_pointed(store: Store, pointer: str) -> Source:
    listing = store.list()
    if is_run(store, listing):  # our own runs have a file `latest` too
        return open_source(store)
    return _open(store.child(pointed_step(store, listing, pointer)), 0)


def _mark_shard(source: Source, name: str) -> None:
    """Note whether a file that was opened alone is only one shard of a checkpoint."""
    catalogue = source.catalogue
    for format in FORMATS:
        if not catalogue.shard_of:
            catalogue.shard_of = format.why_a_shard(source, name) or ""


def _nothing_in(store: Store, listing: Listing) -> NotFoundError | UnsupportedError:
    """The error that says what a folder holds in place of a checkpoint, and what to do about it."""
    if "__0.metadata" in listing.files:
        return UnsupportedError(
            f"DCP saved {store.url()} with use_collectives=False, and that form is not read; save it again "
            "without"
        )
    return NotFoundError(f"{store.url()} holds no checkpoint: {_describe(store, listing)}")


def _describe(store: Store, listing: Listing) -> str:
    from shardfmt.interop.single_file.read import TORCH_ENDINGS

    files, folders = listing
    if any(map(is_data_folder, folders)):
        return f"it has data but no {MANIFEST}, so a save is still running or never finished"
    if any(name.endswith(".distcp") for name in files):
        return "it has DCP's data files but no .metadata, so that save is running or never finished"
    if torch_files := [name for name in files if name.endswith(TORCH_ENDINGS)]:
        return f"it has {list_some(torch_files, 3)}; to read a file of torch.save, name that file"
    if "snapshots" in folders and (revisions := store.list("snapshots").folders):
        return f"it is a model's folder in the Hub cache; name a revision, such as snapshots/{revisions[0]}"
    if unfinished := [step.path for step in foreign_steps(store) if not step.finished]:
        return f"of its steps {list_some(unfinished, 3)}, none looks finished; name one to open it anyway"
    names = list_some([*files, *(f"{name}/" for name in folders)])
    note = f" ({MANIFEST} belongs to another program)" if MANIFEST in files else ""
    known = ", ".join(["shardfmt", *dict.fromkeys(format.name for format in FORMATS)])
    return (
        f"it has {names}{note}. Name a safetensors or torch.save file, or the folder of a checkpoint in one "
        f"of these formats: {known}"
    )
