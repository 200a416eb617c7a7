"""The records of a run folder, and their stored form, which spec/run-folder.md defines."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shardfmt.errors import DamagedError
from shardfmt.format.manifest import seal, unseal
from shardfmt.format.strict_json import Json, count, expect, field, short_repr
from shardfmt.format.versions import FORMAT, PARTIAL, VERSION
from shardfmt.runs.names import is_id, parse_folder
from shardfmt.runs.thinning import OptimizerFiles

MAX_RECORD_BYTES = 1 << 20  # the largest is a position with a mixing ratio for each data set

# The reasons for setting a checkpoint aside.
SUPERSEDED = "superseded"
DAMAGED = "damaged"

_NOT_FINITE = ("nan", "inf", "-inf")


class BaseUse(NamedTuple):
    """Sums up which files of one shared folder a checkpoint needs. A large job has thousands in each."""

    files: int
    nbytes: int
    digest: str

    @classmethod
    def of(cls, sizes: Mapping[str, int]) -> "BaseUse":
        return cls(len(sizes), sum(sizes.values()), xxh3_64_hexdigest("\0".join(sorted(sizes)).encode()))


class StepInfo(NamedTuple):
    """What a manifest says of its place in a run. Without a `run_id`, it was not saved to this folder."""

    step: int
    save_id: str = ""
    run_id: str = ""
    commit: int = 0
    metrics: Mapping[str, float] = {}
    time: str = ""
    writer: str = ""
    """The manager that saved it. Release 1.0 records none."""
    origin: str = ""
    """Which copy of the run folder it was saved to. Release 1.0 records none."""
    tags: tuple[str, ...] = ()
    """The tags that it was saved with, whether or not they still lead to it."""
    base_age: int = 0
    """How many incremental saves ago all bases were written anew."""
    thinned: bool = False
    """Whether its optimizer state has been deleted."""
    former_bases: tuple[str, ...] = ()
    """The shared folders that it listed before that, and needs again if it is put back from a backup."""
    nbytes: int = 0
    """The size of all files that it needs, shared ones included."""
    partial: bool = False
    damage: str = ""
    """Why the manifest cannot be used, if it cannot."""
    too_new: str = ""
    """Why only a later release can load it, if that is so."""

    # These are known only once the whole manifest has been validated.
    logical_bytes: int = 0
    optimizer: OptimizerFiles = "none"
    bases: Mapping[str, BaseUse] = {}
    """By the path of a shared folder."""

    @property
    def own_bytes(self) -> int:
        """The size of the files in its own folder."""
        return self.nbytes - sum(use.nbytes for use in self.bases.values())


class RunRecord(NamedTuple):
    """A run's id, and the copies of its folder that its own checkpoints were saved to."""

    run_id: str
    origin: str = ""
    """The copy that is written now."""
    earlier_origins: Mapping[str, int] = {}
    """For each copy that this one descends from, the last commit that they share."""


class Marker(NamedTuple):
    """Says that the data of one save, which is being written or deleted, belongs to a run."""

    run_id: str
    folder: str
    commit: int
    writer: str = ""
    """The manager that is saving it, under a lease. Empty for a deletion, and for a save of release 1.0."""


class Aside(NamedTuple):
    """Why a checkpoint is set aside."""

    reason: str
    detail: str
    save_id: str = ""
    """The save that this is about. If empty, it is about whatever lies in the folder."""


class Link(NamedTuple):
    """Names one save, so that a later save into the same folder is not taken for it."""

    folder: str
    save_id: str


class Claim(NamedTuple):
    """A reader's hold on saves, or a pruner's notice that it is about to delete them."""

    saves: list[Link]
    expires: float
    """In seconds since 1970, by the clock of the process that wrote it."""


def encode_step_info(info: StepInfo, folder: str) -> dict[str, Json]:
    """The `run` field of a manifest."""
    run: dict[str, Json] = {
        "id": info.run_id,
        "folder": folder,
        "step": info.step,
        "commit": info.commit,
        "time": info.time,
        "metrics": encode_metrics(info.metrics),
        "writer": info.writer,
        "origin": info.origin,
    }
    if info.tags:
        run["tags"] = list(info.tags)
    if info.base_age:
        run["base_age"] = info.base_age
    return run


def decode_step_info(manifest: bytes, folder: str) -> StepInfo:
    """What a manifest in the step folder `folder` says. The rest of the manifest is not checked."""
    record = unseal(manifest)
    sizes = [count(field(file, "size", int), "a size") for file in field(record, "files", list)]
    info = StepInfo(
        parse_folder(folder)[0],
        field(record, "id", str),
        nbytes=sum(sizes),
        partial=PARTIAL in record["required_features"],
    )
    run = field(record, "run", dict, {})
    if not run:
        return info
    run_id = _id(run, "id")
    if field(run, "folder", str) != folder or not is_id(info.save_id):
        run_id = ""  # it was renamed, or was not saved by a manager
    return info._replace(
        step=count(run.get("step"), "the step"),
        run_id=run_id,
        commit=count(run.get("commit"), "the number of the commit", least=1),
        metrics=decode_metrics(field(run, "metrics", dict, {})),
        time=field(run, "time", str, ""),
        writer=field(run, "writer", str, ""),
        origin=field(run, "origin", str, ""),
        tags=tuple(expect(tag, str, "a tag") for tag in field(run, "tags", list, [])),
        base_age=count(run.get("base_age", 0), "'base_age'"),
        thinned=field(run, "thinned", bool, False),
        former_bases=tuple(expect(base, str, "a base") for base in field(run, "former_bases", list, [])),
    )


def encode_metrics(metrics: Mapping[str, float]) -> dict[str, Json]:
    """JSON has no NaN or infinity, so those are spelled out."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def decode_metrics(metrics: Mapping[str, Json]) -> dict[str, float]:
    for value in metrics.values():
        if type(value) not in (int, float) and value not in _NOT_FINITE:
            raise DamagedError(f"a metric must be a number or one of {_NOT_FINITE}, not {short_repr(value)}")
    # By way of text, where an enormous integer gives infinity and no error.
    return {name: float(str(value)) for name, value in metrics.items()}


def encode_run(record: RunRecord) -> bytes:
    return seal_record(
        "run", id=record.run_id, origin=record.origin, earlier_origins=dict(record.earlier_origins)
    )


def decode_run(data: bytes) -> RunRecord:
    record = unseal_record("run", data)
    earlier = field(record, "earlier_origins", dict, {})
    return RunRecord(
        _id(record, "id"),
        field(record, "origin", str, ""),
        {origin: count(commit, "a commit") for origin, commit in earlier.items()},
    )


def encode_marker(marker: Marker) -> bytes:
    return seal_record(
        "unfinished", run=marker.run_id, folder=marker.folder, commit=marker.commit, writer=marker.writer
    )


def decode_marker(data: bytes) -> Marker:
    record = unseal_record("unfinished", data)
    commit = count(record.get("commit"), "'commit'", least=1)
    return Marker(_id(record, "run"), _folder(record), commit, field(record, "writer", str, ""))


def encode_aside(aside: Aside) -> bytes:
    return seal_record("set-aside", reason=aside.reason, detail=aside.detail, id=aside.save_id)


def decode_aside(data: bytes) -> Aside:
    record = unseal_record("set-aside", data)
    reason = field(record, "reason", str)
    if reason not in (SUPERSEDED, DAMAGED):
        raise DamagedError(f"{short_repr(reason)} is no reason to set a checkpoint aside")
    return Aside(reason, field(record, "detail", str, ""), field(record, "id", str, ""))


def encode_tag(links: Sequence[Link]) -> bytes:
    return seal_record("tag", saves=_encode_links(links))


def decode_tag(data: bytes) -> list[Link]:
    return _decode_links(unseal_record("tag", data))


def encode_hold(hold: Claim) -> bytes:
    return _encode_claim("hold", hold)


def decode_hold(data: bytes) -> Claim:
    return _decode_claim("hold", data)


def encode_notice(notice: Claim) -> bytes:
    return _encode_claim("deletion", notice)


def decode_notice(data: bytes) -> Claim:
    return _decode_claim("deletion", data)


def encode_position(step: int, replica: int, position: dict[str, Json]) -> bytes:
    return seal_record("position", step=step, replica=replica, position=position)


def decode_position(data: bytes, step: int, replica: int) -> dict[str, Json]:
    record = unseal_record("position", data)
    if (field(record, "step", int), field(record, "replica", int)) != (step, replica):
        raise DamagedError(f"it is the position of replica {record['replica']} at step {record['step']}")
    return expect(record.get("position"), dict, "'position'")


def seal_record(kind: str, **fields: Json) -> bytes:
    """The bytes of a record, which begins as a manifest does."""
    return seal({"format": FORMAT, "version": VERSION, "required_features": [], "record": kind, **fields})


def unseal_record(kind: str, data: bytes) -> dict[str, Json]:
    """The fields of a record whose checksum holds, and which is of this `kind`."""
    record = unseal(data)
    if record.get("record") != kind:
        raise DamagedError(f"it is not a record of the kind {kind!r}")
    return record


def _encode_claim(kind: str, claim: Claim) -> bytes:
    return seal_record(kind, saves=_encode_links(claim.saves), expires=math.ceil(claim.expires * 1000))


def _decode_claim(kind: str, data: bytes) -> Claim:
    record = unseal_record(kind, data)
    return Claim(_decode_links(record), count(record.get("expires"), "'expires'") / 1000)


def _encode_links(links: Sequence[Link]) -> list[Json]:
    return [{"folder": link.folder, "id": link.save_id} for link in links]


def _decode_links(record: Json) -> list[Link]:
    return [Link(_folder(save), field(save, "id", str)) for save in field(record, "saves", list)]


def _id(record: Json, key: str) -> str:
    text = field(record, key, str)
    if not is_id(text):
        raise DamagedError(f"{key!r} must be 16 hexadecimal digits, not {short_repr(text)}")
    return text


def _folder(record: Json) -> str:
    """A folder's name becomes a path, so anything but the name of a step folder is refused."""
    name = field(record, "folder", str)
    parse_folder(name)
    return name
