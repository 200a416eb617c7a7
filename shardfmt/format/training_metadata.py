"""How far a training run has come. The field names are nanotron's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardfmt.errors import UsageError

R = TypeVar("R")


@dataclass
class DataStageMetadata:
    """Progress within one stage of the data mix. Its counts start from zero.

    Example:
        >>> stage = sf.DataStageMetadata("web", start_training_step=1, consumed_train_samples=640)
        >>> sf.TrainingMetadata(640, 80, last_stage_idx=0, data_stages=[stage]).data_stages[0].name
        'web'
    """

    name: str
    start_training_step: int
    consumed_train_samples: int
    sequence_length: int | None = None
    consumed_tokens_per_dataset_folder: dict[str, int] = field(default_factory=dict)


@dataclass
class TrainingMetadata:
    """Progress of the whole run. Its stages, if it has any, must add up to its totals.

    That is checked when it is made, saved and loaded. `load` updates it in place.

    Raises:
        UsageError: The stages do not add up, or `last_stage_idx` is none of them.

    Example:
        >>> _ = sf.save({"progress": sf.TrainingMetadata(last_train_step=80)}, "step-80")
        >>> sf.open("step-80").metadata.metas.last_train_step
        80
    """

    consumed_train_samples: int = 0
    last_train_step: int = 0
    last_stage_idx: int | None = None
    data_stages: list[DataStageMetadata] | None = None
    consumed_tokens_total: int | None = None

    def __post_init__(self) -> None:
        stages = self.data_stages or []
        if self.last_stage_idx is not None and not 0 <= self.last_stage_idx < len(stages):
            raise UsageError(
                f"last_stage_idx is {self.last_stage_idx}, but there are {len(stages)} data stages"
            )
        samples = sum(stage.consumed_train_samples for stage in stages)
        if stages and samples != self.consumed_train_samples:
            raise UsageError(
                f"the data stages consumed {samples} samples, "
                f"but consumed_train_samples is {self.consumed_train_samples}"
            )
        tokens = [count for stage in stages for count in stage.consumed_tokens_per_dataset_folder.values()]
        if tokens and self.consumed_tokens_total not in (None, sum(tokens)):
            raise UsageError(
                f"the data stages consumed {sum(tokens)} tokens, "
                f"but consumed_tokens_total is {self.consumed_tokens_total}"
            )


@dataclass
class DataPosition:
    """Where one data replica stands. Save it as `PerRank(position, over="dp")`.

    Example:
        >>> _ = sf.save({"position": sf.PerRank(sf.DataPosition(iteration=40), over="dp")}, "step-40")
        >>> position = sf.DataPosition()
        >>> _ = sf.load({"position": sf.PerRank(position, over="dp")}, "step-40")
        >>> position.iteration
        40
    """

    episode: int = 0
    iteration: int = 0
    consumed_samples: int = 0
    mixing_ratio: float | list[float] | dict[str, float] | None = None

    def state_dict(self) -> dict[str, Any]:
        """Its fields as a dict."""
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set its fields. Raises `UsageError` if one has the wrong type."""
        vars(self).update(vars(record_from(DataPosition, state)))


def record_from(kind: type[R], data: object) -> R:
    """A dataclass from plain data, with the types of its fields checked. Unknown keys are ignored."""
    import dacite  # slow to import, and most commands never get here

    if not isinstance(data, Mapping):
        raise UsageError(f"a {kind.__name__} is made from a mapping, not from a {type(data).__name__}")
    try:
        return dacite.from_dict(kind, dict(data))
    except dacite.DaciteFieldError as error:  # its message would print the whole value, of any size
        fault = "is missing" if isinstance(error, dacite.MissingValueError) else "has the wrong type"
        raise UsageError(f"not a valid {kind.__name__}: {error.field_path} {fault}") from None
    except UsageError:
        raise
    except (dacite.DaciteError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"not a valid {kind.__name__}: {error}") from None
