"""`checkpoint_metadata.json`, which has grown with each version."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format import strict_json
from shardfmt.format.progress import TrainingMetadata, record_from
from shardfmt.format.strict_json import Json, brief, count
from shardfmt.interop.nanotron.paths import Topology
from shardfmt.layout.mesh import MAX_RANKS

VERSIONS = ("1.2", "1.3", "1.4", "1.5")

_TOP_LEVEL = ("version", "tp", "dp", "metas", "custom_metas")
_TOKENS = "consumed_tokens_per_dataset_folder"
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


class Metadata(NamedTuple):
    dialect: Dialect
    tp: int
    dp: int
    progress: TrainingMetadata
    custom: Json


def parse_metadata(record: Json) -> Metadata:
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
    return Metadata(dialect, tp, dp, progress, custom)


def check_version(version: str) -> str:
    if version in VERSIONS:
        return version
    major, _, minor = version.partition(".")
    if all(part.isascii() and part.isdigit() and len(part) < 9 for part in (major, minor)) and (
        (int(major), int(minor)) > tuple(map(int, VERSIONS[-1].split(".")))
    ):
        raise TooNewError(f"is of nanotron's version {version}, and the newest one known is {VERSIONS[-1]}")
    raise DamagedError(f"its version is {brief(version)}, and only {', '.join(VERSIONS)} are read")


def likely_version(progress: TrainingMetadata, model_config: Json) -> str:
    """The oldest version that has all the fields in use. Later releases of nanotron accept it too."""
    stages = progress.data_stages or []
    if progress.consumed_tokens_total is not None or any(stage.sequence_length for stage in stages):
        return "1.5"
    if not stages:
        return "1.2"
    return "1.4" if "rope_interleaved" in model_config else "1.3"


def encode_metadata(dialect: Dialect, sizes: Topology, progress: TrainingMetadata, custom: Json) -> bytes:
    def of_version(record: dict[str, Json]) -> dict[str, Json]:
        """Fields of later versions are left out, unless that would lose something."""
        return {
            k: v for k, v in record.items() if _SINCE.get(k, "") <= dialect.version or v not in (None, {})
        }

    metas = of_version(dataclasses.asdict(progress))
    if metas.get("data_stages"):
        metas["data_stages"] = [of_version(stage) for stage in metas["data_stages"]]
    record = {
        **({"cp": 1} if dialect.version >= _SINCE["cp"] else {}),
        **dialect.top_level,
        **of_version({"version": dialect.version, "tp": sizes.tp, "dp": sizes.dp, "custom_metas": custom}),
        "metas": {**dialect.metas, **metas},
    }
    return json.dumps(record, indent=2, sort_keys=True).encode()
