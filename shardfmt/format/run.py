"""The names and records of a run folder, which spec/run-folder.md defines."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardfmt.errors import DamagedError
from shardfmt.format.manifest import seal, unseal
from shardfmt.format.strict_json import Json, brief, count, expect, field
from shardfmt.format.versions import FORMAT, PARTIAL, VERSION

RUN_FILE = "shardfmt-run.json"
POINTER = "latest"
KEEPER = "keeper"
TAGS, UNFINISHED, SET_ASIDE, POSITIONS = "tags", "unfinished", "set-aside", "positions"
SUPERSEDED, DAMAGED = "superseded", "damaged"
LATEST, BEST = "latest", "best"

MAX_RECORD_BYTES = 1 << 20  # the largest is a position with a mixing ratio for each data set

ID = re.compile(r"[0-9a-f]{16}")
DRAFT = re.compile(r"\.shardfmt-[0-9a-f]{16}\.tmp")
_FOLDER = re.compile(r"step-([0-9]{1,16})(?:\.([0-9]{1,9}))?")
_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_NOT_FINITE = ("nan", "inf", "-inf")


class Stamp(NamedTuple):
    """What a manifest says of its place in a run. Without a `run_id` it was not saved in this folder."""

    step: int
    save_id: str = ""
    run_id: str = ""
    commit: int = 0
    metrics: Mapping[str, float] = {}
    time: str = ""
    nbytes: int = 0
    partial: bool = False
    damage: str = ""
    """Why the manifest cannot be used, if it cannot."""


class Marker(NamedTuple):
    """Says that the data of one save, which is being written or deleted, belongs to a run."""

    run_id: str
    folder: str
    commit: int


class Aside(NamedTuple):
    reason: str
    detail: str


class Link(NamedTuple):
    """A save that a tag may lead to."""

    folder: str
    save_id: str


def folder_name(step: int, attempt: int = 0) -> str:
    return f"step-{step}.{attempt}" if attempt else f"step-{step}"


def is_step_folder(name: str) -> bool:
    return _FOLDER.fullmatch(name) is not None


def parse_folder(name: str) -> tuple[int, int]:
    """The step and the attempt in the name of a step folder."""
    found = _FOLDER.fullmatch(name)
    if found is None:
        raise DamagedError(f"{brief(name)} is not the name of a step folder")
    return int(found[1]), int(found[2] or 0)


def is_tag(name: str) -> bool:
    return _TAG.fullmatch(name) is not None and name not in (LATEST, BEST) and not is_step_folder(name)


def record_path(kind: str, name: str) -> str:
    return f"{kind}/{name}.json"


def position_path(step: int, replica: int) -> str:
    return f"{POSITIONS}/{folder_name(step)}/replica-{replica}.json"


def encode_stamp(stamp: Stamp, folder: str) -> dict[str, Json]:
    """The `run` field of a manifest."""
    return {
        "id": stamp.run_id,
        "folder": folder,
        "step": stamp.step,
        "commit": stamp.commit,
        "time": stamp.time,
        "metrics": encode_metrics(stamp.metrics),
    }


def encode_metrics(metrics: Mapping[str, float]) -> dict[str, Json]:
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def decode_stamp(manifest: bytes, folder: str) -> Stamp:
    record = unseal(manifest)
    stamp = Stamp(
        parse_folder(folder)[0],
        field(record, "id", str),
        nbytes=sum(count(field(file, "size", int), "a size") for file in field(record, "files", list)),
        partial=PARTIAL in record["required_features"],
    )
    run = field(record, "run", dict, {})
    if not run:
        return stamp
    run_id = _id(run, "id")
    at_home = field(run, "folder", str) == folder and ID.fullmatch(stamp.save_id)
    return stamp._replace(
        step=count(run.get("step"), "the step"),
        run_id=run_id if at_home else "",
        commit=count(run.get("commit"), "the number of the commit", least=1),
        metrics={name: _metric(value) for name, value in field(run, "metrics", dict, {}).items()},
        time=field(run, "time", str, ""),
    )


def _metric(value: Json) -> float:
    if type(value) in (int, float) or value in _NOT_FINITE:
        return float(str(value))  # by way of text, where an enormous integer gives infinity and no error
    raise DamagedError(f"a metric must be a number or one of {_NOT_FINITE}, not {brief(value)}")


def _id(record: Json, key: str) -> str:
    if not ID.fullmatch(text := field(record, key, str)):
        raise DamagedError(f"{key!r} must be 16 hexadecimal digits, not {brief(text)}")
    return text


def _folder(record: Json) -> str:
    parse_folder(name := field(record, "folder", str))
    return name


def _seal(kind: str, **fields: Json) -> bytes:
    return seal({"format": FORMAT, "version": VERSION, "required_features": [], "record": kind, **fields})


def _unseal(kind: str, data: bytes) -> dict[str, Json]:
    record = unseal(data)
    if record.get("record") != kind:
        raise DamagedError(f"it is not a record of the kind {kind!r}")
    return record


def encode_run(run_id: str) -> bytes:
    return _seal("run", id=run_id)


def decode_run(data: bytes) -> str:
    return _id(_unseal("run", data), "id")


def encode_marker(marker: Marker) -> bytes:
    return _seal("unfinished", run=marker.run_id, folder=marker.folder, commit=marker.commit)


def decode_marker(data: bytes) -> Marker:
    record = _unseal("unfinished", data)
    return Marker(_id(record, "run"), _folder(record), count(record.get("commit"), "'commit'", least=1))


def encode_aside(aside: Aside) -> bytes:
    return _seal("set-aside", reason=aside.reason, detail=aside.detail)


def decode_aside(data: bytes) -> Aside:
    record = _unseal("set-aside", data)
    if field(record, "reason", str) not in (SUPERSEDED, DAMAGED):
        raise DamagedError(f"{brief(record['reason'])} is no reason to set a checkpoint aside")
    return Aside(record["reason"], field(record, "detail", str, ""))


def encode_tag(links: Sequence[Link]) -> bytes:
    return _seal("tag", saves=[{"folder": folder, "id": save_id} for folder, save_id in links])


def decode_tag(data: bytes) -> list[Link]:
    saves = field(_unseal("tag", data), "saves", list)
    return [Link(_folder(save), field(save, "id", str)) for save in saves]


def encode_position(step: int, replica: int, position: dict[str, Json]) -> bytes:
    return _seal("position", step=step, replica=replica, position=position)


def decode_position(data: bytes, step: int, replica: int) -> dict[str, Json]:
    record = _unseal("position", data)
    if (field(record, "step", int), field(record, "replica", int)) != (step, replica):
        raise DamagedError(f"it is the position of replica {record['replica']} at step {record['step']}")
    return expect(record.get("position"), dict, "'position'")
