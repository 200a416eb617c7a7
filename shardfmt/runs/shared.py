"""The folder `shared` of a run, which holds the bases of incremental saves: who needs which of its files.

A save uses only bases that the checkpoint before it lists. So once no manifest lists a file and no save is in
progress, none ever will, and deleting it needs no lock.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shardfmt.engine.read.headers import read_head, read_manifest
from shardfmt.engine.write.commit import data_folder, is_data_folder
from shardfmt.errors import DamagedError, NotFoundError, StorageError, TooNewError, list_some
from shardfmt.format.file_records import SHARED_FOLDER, shared_folder
from shardfmt.format.manifest import MANIFEST, is_manifest
from shardfmt.runs import names
from shardfmt.runs.disk import is_link
from shardfmt.runs.files import StepCache, read_each, read_step, record_names, shared_files, undamaged
from shardfmt.runs.history import History
from shardfmt.runs.records import BaseUse
from shardfmt.runs.scan import Scope, read_history
from shardfmt.storage import Store

Sizes = dict[str, int]
"""The size of each of some shared files, by its path from the run folder."""


class Unneeded(NamedTuple):
    """The shared files that can be deleted."""

    files: Sizes
    folders: list[str]
    """The folders of which nothing else is left."""
    problem: str = ""
    """Why none can, although some seem unneeded."""
    awaited: Sequence[str] = ()
    """The leases of the unfinished saves, if those are why none can."""


def find_unneeded(
    run: Store, scope: Scope, cache: StepCache, deleted: Collection[str] = (), released: Collection[str] = ()
) -> Unneeded:
    """The shared files that no checkpoint needs, or that none would without the step folders `deleted`.

    Args:
        released: The shared folders of the saves that the caller has just deleted or thinned.
    """
    # In this order: the save that wrote a listed file then either has its lease, or is seen committed.
    stored = _stored_files(run)
    if not stored:
        return Unneeded({}, [])
    leases = _leases(run)
    history = read_history(run, scope, cache)
    steps = [folder for folder in history.steps if folder not in deleted]
    unneeded = _not_listed(run, history, steps, stored)
    by_index = scope.use_index and history.contents.has_index
    if by_index and unneeded is None:
        return _find_without_index(run, scope, cache, deleted)
    if not unneeded:
        return Unneeded({}, [])

    unknown = [folder for folder in steps if history.steps[folder].damage or history.steps[folder].too_new]
    unknown += history.contents.unreachable
    for folder in _other_folders(run):
        try:
            needed = _needs_of(run, folder)
        except (DamagedError, TooNewError):
            unknown.append(folder)
        else:
            unneeded = {path: size for path, size in unneeded.items() if path not in needed}
    if saving := (leases | _leases(run)) - {info.save_id for info in history.steps.values()}:
        theirs = {shared_folder(data_folder(save_id)) for save_id in saving}
        if all(path.rpartition("/")[0] in theirs for path in unneeded):
            return Unneeded({}, [])
        return Unneeded({}, [], awaited=sorted(map(names.lease_path, saving)))
    if unknown and unneeded:
        problem = (
            f"no shared file of {run.url()} is deleted while these may need any of them: "
            f"{list_some(unknown)}. `shardfmt prune --set-aside` deletes those that are damaged"
        )
        return Unneeded({}, [], problem)
    if by_index and unneeded and _has_been_put_back(run, history, cache, unneeded, released):
        return _find_without_index(run, scope, cache, deleted)
    folders = [folder for folder, files in stored.items() if files.keys() <= unneeded.keys()]
    return Unneeded(unneeded, folders)


def _find_without_index(run: Store, scope: Scope, cache: StepCache, deleted: Collection[str]) -> Unneeded:
    run.delete(names.INDEX)
    return find_unneeded(run, replace(scope, use_index=False), cache, deleted)


def exclusive_bytes(run: Store, history: History) -> dict[str, int]:
    """For each checkpoint, the bytes that no other needs, which deleting it would free."""
    uses = Counter((base, use) for info in history.steps.values() for base, use in info.bases.items())
    files: dict[tuple[str, BaseUse], Sizes] = {}
    for folder, info in history.steps.items():
        if any(key not in files for key in info.bases.items()):
            try:
                listed = shared_files(read_manifest(run.child(folder)))
            except NotFoundError:  # it has just been pruned
                listed = {}
            files |= {(base, use): listed.get(base, {}) for base, use in info.bases.items()}
    users: Counter[str] = Counter()
    for key, sizes in files.items():
        users.update(dict.fromkeys(sizes, uses[key]))
    exclusive = {}
    for folder, info in history.steps.items():
        alone = [size for key in info.bases.items() for path, size in files[key].items() if users[path] == 1]
        exclusive[folder] = info.own_bytes + sum(alone)
    return exclusive


def _stored_files(run: Store) -> dict[str, Sizes]:
    """The files of each base folder. What else lies in `shared`, or behind a link, is not ours to delete."""
    if is_link(run, SHARED_FOLDER):
        return {}
    shared = run.child(SHARED_FOLDER)
    if run.remote:  # one request lists a thousand files
        sizes = shared.walk()
    else:  # a user's folder there may be huge, or closed to us
        folders = [
            name for name in shared.list().folders if is_data_folder(name) and not is_link(shared, name)
        ]
        sizes = {f"{name}/{file}": size for name in folders for file, size in shared.list(name).files.items()}
    stored: defaultdict[str, Sizes] = defaultdict(dict)
    for path, size in sizes.items():
        folder = path.rpartition("/")[0]
        if is_data_folder(folder):
            stored[f"{SHARED_FOLDER}/{folder}"][f"{SHARED_FOLDER}/{path}"] = size
    return stored


def _leases(run: Store) -> set[str]:
    return set(record_names(run.list(names.UNFINISHED), names.is_id, names.LEASE_ENDING))


def _has_been_put_back(
    run: Store, history: History, cache: StepCache, unneeded: Sizes, released: Collection[str]
) -> bool:
    """Whether a folder has a manifest that the index does not know, as after a restore from a backup.

    Files that no deletion of the caller's explains may have come back with any step. The others can be needed
    only by a step that has listed their folder before, so a long run reads no more for them than a short one.
    """
    bases = {path.rpartition("/")[0] for path in unneeded}
    folders = {*history.foreign(), *history.protected()}
    for folder, info in history.steps.items():
        if not bases.issubset(released) or not bases.isdisjoint([*info.bases, *info.former_bases]):
            folders.add(folder)
    found = undamaged(read_each(run, partial(read_step, run, validate=True, cache=cache), sorted(folders)))
    return any(
        folder not in history.steps or info.bases != history.steps[folder].bases
        for folder, info in found.items()
    )


def _not_listed(run: Store, history: History, steps: list[str], stored: dict[str, Sizes]) -> Sizes | None:
    """The stored files that none of `steps` lists. It reads a manifest only if the summary leaves doubt.

    It is None if that has changed, as when another process is pruning, which will look again when it is done.
    """
    users: defaultdict[str, dict[BaseUse, str]] = defaultdict(dict)
    for folder in steps:
        for base, use in history.steps[folder].bases.items():
            users[base][use] = folder  # one step stands for all that list the same files
    unneeded: Sizes = {}
    for base, files in stored.items():
        if any(use.files >= len(files) for use in users[base]):
            continue
        needed: set[str] = set()
        for use, folder in users[base].items():
            try:
                listed = shared_files(read_manifest(run.child(folder))).get(base, {})
            except NotFoundError:
                return None
            if BaseUse.of(listed) != use:
                return None
            needed.update(listed)
        unneeded |= {path: size for path, size in files.items() if path not in needed}
    return unneeded


def _other_folders(run: Store) -> list[str]:
    ours = names.RECORD_FOLDERS
    return [name for name in run.list().folders if name not in ours and not names.is_step_folder(name)]


def _needs_of(run: Store, folder: str) -> set[str]:
    """The files of a checkpoint that is not a step, by their paths from the run folder.

    A copy, as by `cp -r step-100 best`, still needs its bases. And a user may have saved to `shared` itself.
    """
    checkpoint = run.child(folder)
    try:
        if not is_manifest(read_head(checkpoint, MANIFEST)):
            return set()
        files = read_manifest(checkpoint).files
        return {path if file.shared else f"{folder}/{path}" for path, file in files.items()}
    except NotFoundError:
        return set()
    except StorageError as error:
        if isinstance(error.__cause__, PermissionError):  # such as `lost+found`, which is no copy of ours
            return set()
        raise
