"""The names of the files and folders in a run, which spec/run-folder.md defines."""

import re
from functools import lru_cache

from shardfmt.errors import DamagedError
from shardfmt.format.strict_json import short_repr

POINTER = "latest"
KEEPER = "keeper"
INDEX = "shardfmt-index.json"

TAGS = "tags"
HOLDS = "holds"
UNFINISHED = "unfinished"
SET_ASIDE = "set-aside"
POSITIONS = "positions"
RECORD_FOLDERS = (UNFINISHED, SET_ASIDE, HOLDS, TAGS, POSITIONS)

RECORD_ENDING = ".json"
LEASE_ENDING = ".lease"
NOTICE_ENDING = ".deletion"

# What a caller may ask for besides a step, a folder or a tag.
LATEST = "latest"
BEST = "best"

_ID = re.compile(r"[0-9a-f]{16}")
_FOLDER = re.compile(r"step-([0-9]{1,16})(?:\.([0-9]{1,9}))?")
_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def is_id(text: str) -> bool:
    """Whether `text` has the form of the id of a run, a save, a writer or a hold."""
    return _ID.fullmatch(text) is not None


def folder_name(step: int, attempt: int = 0) -> str:
    """The name of a step folder. A step that is saved again gets a higher `attempt`."""
    if attempt:
        return f"step-{step}.{attempt}"
    return f"step-{step}"


def is_step_folder(name: str) -> bool:
    return _FOLDER.fullmatch(name) is not None


@lru_cache(maxsize=1 << 15)  # sorting a long run asks for each name many times
def parse_folder(name: str) -> tuple[int, int]:
    """The step and the attempt in the name of a step folder."""
    found = _FOLDER.fullmatch(name)
    if found is None:
        raise DamagedError(f"{short_repr(name)} is not the name of a step folder")
    return int(found[1]), int(found[2] or 0)


def is_tag(name: str) -> bool:
    return _TAG.fullmatch(name) is not None and name not in (LATEST, BEST) and not is_step_folder(name)


def record_path(kind: str, name: str) -> str:
    """The path of a record in the folder `kind`, such as `TAGS`."""
    return f"{kind}/{name}{RECORD_ENDING}"


def marker_path(save_id: str) -> str:
    return record_path(UNFINISHED, save_id)


def lease_path(save_id: str) -> str:
    return f"{UNFINISHED}/{save_id}{LEASE_ENDING}"


def notice_path(notice_id: str) -> str:
    return f"{UNFINISHED}/{notice_id}{NOTICE_ENDING}"


def position_path(step: int, replica: int) -> str:
    return record_path(f"{POSITIONS}/{folder_name(step)}", f"replica-{replica}")
