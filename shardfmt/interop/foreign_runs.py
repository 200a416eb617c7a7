"""Other programs' run folders: which steps they hold, and which one they stand for."""

import re
from typing import NamedTuple

from shardfmt.engine.threads import run_all
from shardfmt.engine.write.commit import is_data_folder
from shardfmt.errors import DamagedError, NotFoundError
from shardfmt.format.lenient_text import read_typed_text
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.strict_json import damaged, reading_file, short_repr
from shardfmt.format.versions import FORMAT
from shardfmt.interop.formats import FORMATS, RUN_POINTERS, ForeignFormat, first_match, format_of
from shardfmt.storage import Listing, Store
from shardfmt.storage.base import join

_MAX_POINTER_BYTES = 4096
_REMOTE_THREADS = 16
_STEP_FILE_ENDING = ".ckpt"  # only Lightning's steps may be files
_NUMBER = re.compile(r"[0-9]{1,18}")
# Lightning and Accelerate keep a run's checkpoints in the first of these subfolders, torchtitan in the
# second.
_SUBFOLDERS = ("checkpoints", "checkpoint")


class ForeignStep(NamedTuple):
    """A checkpoint in another program's run folder."""

    step: int | None
    """None for one whose name has no number, such as a DeepSpeed tag."""
    path: str
    """Its folder or file, relative to the run."""
    format: str
    finished: bool
    """Whether it has the file that its writer leaves last, as far as its format has one."""
    latest: bool = False
    """Whether the run folder stands for it."""


def foreign_steps(store: Store) -> list[ForeignStep]:
    """The checkpoints of another program's run, oldest first. It is empty if `store` is no such run."""
    listing = store.list()
    steps = _find_steps(store, listing)
    pointers = [pointer for pointer in RUN_POINTERS if pointer in listing.files]
    if not pointers:
        newest = _newest(steps)
        latest = newest.path if newest else None
    else:
        try:
            latest = pointed_step(store, listing, pointers[0])
        except (NotFoundError, DamagedError):  # the steps are still worth listing
            latest = None
    if latest is not None and all(step.path != latest for step in steps):
        steps.append(_describe(store, None, latest, "unknown"))
    return [step._replace(latest=step.path == latest) for step in steps]


def pointed_step(store: Store, listing: Listing, pointer: str) -> str:
    """The subfolder that the file `pointer` names, by its name or by its step."""
    data = store.read(pointer, _MAX_POINTER_BYTES)
    with reading_file(store.url(pointer)):
        text = read_typed_text(data).strip()
    if text not in listing.folders:  # the trainer may have saved it since the folder was listed
        listing = store.list()
    candidates = [text] if text in listing.folders else []
    if _NUMBER.fullmatch(text):
        candidates += [name for name in listing.folders if _step_of(name) == int(text)]
    elif not candidates and _step_of(text) is None:
        fault = f"it holds {short_repr(text)} in place of a step number or the name of a folder beside it"
        raise damaged(store.url(pointer), fault)
    for name in candidates:
        if any(store.list(name)):
            return name
    raise NotFoundError(
        f"{store.url(pointer)} names step {text}, which is not there; name a step's folder instead"
    )


def newest_step(store: Store, listing: Listing) -> tuple[ForeignStep | None, list[str]]:
    """The newest finished checkpoint of a run with no pointer, and the paths of later, unfinished ones."""
    steps = _find_steps(store, listing)
    newest = _newest(steps)
    later = steps if newest is None else steps[steps.index(newest) + 1 :]
    return newest, [step.path for step in later]


def is_step_name(name: str) -> bool:
    """Whether some trainer gives its checkpoints such a name."""
    return _naming_format(name) is not None


def meant_format(folder: str, listing: Listing) -> ForeignFormat | None:
    """The format of a checkpoint's folder. Its name tells where the files that mark that format are lost."""
    found, named = format_of(listing), _naming_format(folder)
    return named if found and named and named.begins_as == found.name else found


def _newest(steps: list[ForeignStep]) -> ForeignStep | None:
    return next((step for step in reversed(steps) if step.finished), None)


def _naming_format(name: str) -> ForeignFormat | None:
    """The first format that gives its checkpoints such a name."""
    return next((each for each in FORMATS if each.steps and re.fullmatch(each.steps, name, re.ASCII)), None)


def _step_of(name: str) -> int | None:
    """The step in the name of a checkpoint."""
    for format in FORMATS:
        match = re.fullmatch(format.steps, name, re.ASCII) if format.steps else None
        if match and _NUMBER.fullmatch(match[1] or ""):
            return int(match[1])
    return None


def _find_steps(store: Store, listing: Listing) -> list[ForeignStep]:
    steps = _steps_in(store, "", listing)
    for folder in _SUBFOLDERS:
        if not steps and folder in listing.folders:
            steps = _steps_in(store, folder, store.list(folder))
    return steps


def _steps_in(store: Store, folder: str, listing: Listing) -> list[ForeignStep]:
    def examine(name: str) -> ForeignStep | None:
        format, path = _naming_format(name), join(folder, name)
        if format is None:
            return None
        step = _step_of(name)
        try:
            if step is None:
                step = format.step_inside(store.child(path))
        except DamagedError:
            return ForeignStep(None, path, format.name, finished=False)
        if step is None:
            return None
        if name in listing.files:
            return ForeignStep(step, path, format.name, finished=True)
        return _describe(store, step, path, format.name)

    names = [*listing.folders, *(name for name in listing.files if name.endswith(_STEP_FILE_ENDING))]
    found = run_all(examine, filter(is_step_name, names), _REMOTE_THREADS if store.remote else 1)
    steps = [step for step in found if step is not None]
    # Of two with one step, the longer name is taken: Lightning adds `-v1` to the later.
    steps.sort(key=lambda step: (step.step is None, step.step or 0, len(step.path), step.path))
    begun = {format.begins_as for format in FORMATS if any(step.format == format.name for step in steps)}
    return [step._replace(finished=False) if step.format in begun else step for step in steps]


def _describe(store: Store, step: int | None, path: str, likely_format: str) -> ForeignStep:
    listing = store.list(path)
    if MANIFEST in listing.files:
        return ForeignStep(step, path, FORMAT, finished=True)
    # shardfmt leaves a `.metadata` in torchtitan's steps before it writes anything else.
    if any(map(is_data_folder, listing.folders)) or list(listing.files) == [".metadata"]:
        return ForeignStep(step, path, FORMAT, finished=False)
    format = format_of(listing)
    if format is not None:
        finished = format.commit is None or first_match(format.commit, listing) is not None
        return ForeignStep(step, path, format.name, finished)
    has_pointer = any(pointer in listing.files for pointer in RUN_POINTERS)  # as Lightning's with DeepSpeed
    return ForeignStep(step, path, likely_format, finished=has_pointer)
