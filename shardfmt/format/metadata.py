"""Descriptions of a checkpoint and of a piece, in the terms that nanotron uses."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from shardfmt.errors import UsageError
from shardfmt.format.strict_json import short_repr
from shardfmt.format.training_metadata import TrainingMetadata
from shardfmt.layout import SlicesPair
from shardfmt.layout.layout import MAX_PAIRS, as_shape


@dataclass(frozen=True)
class CheckpointMetadata:
    """What a checkpoint says of itself. An axis that its mesh lacks has size 1.

    Example:
        >>> _ = sf.save({"w": torch.ones(2)}, "ckpt", metadata={"commit": "3f2a"})
        >>> metadata = sf.open("ckpt").metadata
        >>> metadata.tp, metadata.custom_metas
        (1, {'commit': '3f2a'})
    """

    version: Version
    tp: int
    dp: int
    metas: TrainingMetadata | None = None
    """The progress that was saved with the state, if any was."""
    custom_metas: dict[str, Any] | None = None
    """What was passed to `save` as `metadata`."""
    pp: int = 1
    mesh: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TensorMetadata:
    """The place of a shard in its whole tensor, as nanotron keeps it in a weight file.

    Example:
        >>> pairs = "0,2,None#2,4,None"
        >>> stored = {"version": "1.4", "local_global_slices_pairs": pairs, "unsharded_shape": "(4,)"}
        >>> metadata = sf.TensorMetadata.from_str_dict(stored)
        >>> metadata.local_global_slices_pairs[0].global_slices
        (slice(2, 4, None),)
        >>> metadata.to_str_dict() == stored
        True
    """

    version: Version
    local_global_slices_pairs: tuple[SlicesPair, ...]
    unsharded_shape: tuple[int, ...]

    def to_str_dict(self) -> dict[str, str]:
        """Return the strings that nanotron writes into the metadata of a safetensors file."""
        pairs = [
            f"{_region(pair.local_slices)}#{_region(pair.global_slices)}"
            for pair in self.local_global_slices_pairs
        ]
        return {
            "version": str(self.version),
            "local_global_slices_pairs": ";".join(pairs),
            "unsharded_shape": str(as_shape(self.unsharded_shape)),
        }

    @classmethod
    def from_str_dict(cls, dictionary: Mapping[str, str]) -> TensorMetadata:
        """Parse what `to_str_dict` gives. Raises `UsageError` if an entry is missing or malformed."""
        try:
            pairs = dictionary["local_global_slices_pairs"].strip()
            if pairs.count(";") >= MAX_PAIRS:
                raise ValueError(f"more than {MAX_PAIRS} slice pairs")
            return cls(
                Version(dictionary["version"]),
                tuple(map(_parse_pair, pairs.split(";"))) if pairs else (),
                _parse_shape(dictionary["unsharded_shape"]),
            )
        except KeyError as error:
            raise UsageError(f"the tensor metadata lacks {error}") from None
        except ValueError as error:
            raise UsageError(f"the tensor metadata cannot be read: {short_repr(str(error))}") from None


def _region(slices: tuple[slice, ...]) -> str:
    return "|".join(f"{part.start},{part.stop},{part.step}" for part in slices)


def _parse_pair(text: str) -> SlicesPair:
    sides = text.split("#")
    if len(sides) != 2:
        raise ValueError(f"{text} is not two regions joined by #")
    return SlicesPair(_parse_region(sides[0]), _parse_region(sides[1]))


def _parse_region(text: str) -> tuple[slice, ...]:
    if not text:  # a scalar has no dimension
        return ()
    return tuple(map(_parse_slice, text.split("|")))


def _parse_slice(text: str) -> slice:
    bounds = [None if bound.strip() == "None" else int(bound) for bound in text.split(",")]
    if len(bounds) != 3:
        raise ValueError(f"{text} is not start,stop,step")
    return slice(*bounds)


def _parse_shape(text: str) -> tuple[int, ...]:
    plain = re.sub(r"np\.int(?:32|64)\((\d+)\)", r"\1", text).strip()  # how numpy 2 prints its integers
    if not (plain.startswith("(") and plain.endswith(")")):
        raise ValueError(f"{text} is not a shape")
    return as_shape([int(size) for size in plain[1:-1].split(",") if size.strip()])
