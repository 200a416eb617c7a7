"""`checkpoint_metadata.json`, which has grown with each version."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format import strict_json
from shardfmt.format.strict_json import Json, count, short_repr
from shardfmt.format.training_metadata import DataStageMetadata, TrainingMetadata, record_from
from shardfmt.interop.nanotron.paths import Topology
from shardfmt.layout.mesh import MAX_RANKS

VERSIONS = ("1.2", "1.3", "1.4", "1.5")

_NEWEST = (1, 5)
_VERSION = re.compile(r"([0-9]{1,8})\.([0-9]{1,8})")
_TOP_LEVEL = ("version", "tp", "dp", "metas", "custom_metas")
_TOKENS = "consumed_tokens_per_dataset_folder"
# The version that each field came with.
_SINCE = {
    "custom_metas": "1.3",
    "last_stage_idx": "1.3",
    "data_stages": "1.3",
    _TOKENS: "1.5",  # and in late 1.4, whose readers do without it when it is empty
    "cp": "1.5",
    "consumed_tokens_total": "1.5",
    "sequence_length": "1.5",
}


@dataclass
class Dialect:
    """What it takes, beyond the training state, to write a folder for the nanotron that saved it."""

    version: str
    scheduler_per_rank: bool | None = None
    """Whether each rank has a scheduler file of its own. That began within version 1.4."""
    top_level: dict[str, Any] = field(default_factory=dict)
    """Further fields of the metadata, such as `cp`."""
    metas: dict[str, Any] = field(default_factory=dict)
    """Further fields of its `metas`, which forks add."""


class NanotronMetadata(NamedTuple):
    """The content of the file. It does not record pp."""

    dialect: Dialect
    tp: int
    dp: int
    progress: TrainingMetadata
    custom: Json


def parse_metadata(record: Json) -> NanotronMetadata:
    version = check_version(strict_json.field(record, "version", str))
    tp, dp = (count(record.get(axis), repr(axis), MAX_RANKS, least=1) for axis in ("tp", "dp"))
    metas, custom = strict_json.field(record, "metas", dict), record.get("custom_metas")
    progress = record_from(TrainingMetadata, metas)
    dialect = Dialect(
        version,
        top_level={key: value for key, value in record.items() if key not in _TOP_LEVEL},
        metas={key: value for key, value in metas.items() if key not in vars(progress)},
    )
    if custom is not None:
        strict_json.expect(custom, dict, "'custom_metas'")
    return NanotronMetadata(dialect, tp, dp, progress, custom)


def check_version(version: str) -> str:
    if version in VERSIONS:
        return version
    numbers = _VERSION.fullmatch(version)
    if numbers and (int(numbers[1]), int(numbers[2])) > _NEWEST:
        raise TooNewError(f"is of nanotron's version {version}, and the newest one known is {VERSIONS[-1]}")
    raise DamagedError(f"its version is {short_repr(version)}, and only {', '.join(VERSIONS)} are read")


def starting_progress(model_config: Json) -> TrainingMetadata:
    """The progress of a run that has not begun, in the form of the releases that have such a config."""
    if "rope_interleaved" not in model_config:
        return TrainingMetadata()
    first_stage = DataStageMetadata("stable", start_training_step=1, consumed_train_samples=0)
    return TrainingMetadata(last_stage_idx=0, data_stages=[first_stage])


def likely_version(progress: TrainingMetadata, model_config: Json) -> str:
    """The oldest version that has all the fields in use. Later releases of nanotron accept it too."""
    stages = progress.data_stages or []
    if progress.consumed_tokens_total is not None or any(stage.sequence_length for stage in stages):
        return "1.5"
    if not stages:
        return "1.2"
    return "1.4" if "rope_interleaved" in model_config else "1.3"


def encode_metadata(dialect: Dialect, sizes: Topology, progress: TrainingMetadata, custom: Json) -> bytes:
    """The file as the nanotron of `dialect` writes it."""
    version = dialect.version
    metas = _fields_of_version(dataclasses.asdict(progress), version)
    if metas.get("data_stages"):
        metas["data_stages"] = [_fields_of_version(stage, version) for stage in metas["data_stages"]]

    record: dict[str, Json] = {}
    if version >= _SINCE["cp"]:
        record["cp"] = 1
    record |= dialect.top_level
    record |= _fields_of_version(
        {"version": version, "tp": sizes.tp, "dp": sizes.dp, "custom_metas": custom}, version
    )
    record["metas"] = dialect.metas | metas
    return json.dumps(record, indent=2, sort_keys=True).encode()


def _fields_of_version(record: dict[str, Json], version: str) -> dict[str, Json]:
    """`record` without the fields of later versions, unless that would lose something."""
    return {
        key: value
        for key, value in record.items()
        if _SINCE.get(key, "") <= version or value not in (None, {})
    }
