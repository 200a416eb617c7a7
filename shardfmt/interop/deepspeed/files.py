"""The files in the folder of a DeepSpeed tag: their names, whether all are there, and reading one."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, list_some
from shardfmt.format.strict_json import damaged, short_repr
from shardfmt.interop.torch_save.allow_list import records
from shardfmt.interop.torch_save.read import read_archive, small_read_threads
from shardfmt.interop.torch_save.zip import Archive
from shardfmt.storage import Listing

_N = "([0-9]{1,7})"
_MODEL = re.compile(rf"(?:zero_pp_rank_{_N}_)?mp_rank_{_N}_model_states\.pt")
_ZERO = re.compile(rf"(?:bf16_)?zero_pp_rank_{_N}_mp_rank_{_N}_?optim_states\.pt")
_LAYER = re.compile(rf"layer_{_N}(?:-model_{_N})?-model_states\.pt")
_EXPERT = re.compile(rf"(?:layer_{_N}_)?expert_{_N}_mp_rank_{_N}_model_states\.pt")
_EXPERT_OPTIMIZER = re.compile(rf"expp_rank_{_N}_mp_rank_{_N}_optim_states\.pt")

_CLASSES = records(
    [
        "deepspeed.runtime.fp16.loss_scaler.LossScaler",
        "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
        "argparse.Namespace",  # trainers put their arguments in the client state
    ]
)

Numbers = tuple[int, ...]


class TagFiles:
    """A folder's files by kind, each under the numbers in its name. A number that a name lacks is 0."""

    def __init__(self, url: str, listing: Listing) -> None:
        self._url, self._listing = url, listing
        self.models = self._find(_MODEL)
        """By data-parallel and model-parallel rank. Only ZeRO-3 has one for each data-parallel rank."""
        self.zero = self._find(_ZERO)
        """The ZeRO optimizer's, by data-parallel and model-parallel rank."""
        self.layers = self._find(_LAYER)
        """The pipeline engine's, by layer and tensor-parallel rank."""
        self.experts = self._find(_EXPERT)
        """By MoE layer, expert and model-parallel rank."""
        self.expert_optimizers = self._find(_EXPERT_OPTIMIZER)
        """Those of an MoE model without ZeRO, by expert-parallel and model-parallel rank."""

    @property
    def weights_partitioned(self) -> bool:
        """Whether the model files are those of ZeRO-3."""
        return any(name.startswith("zero_pp_rank_") for name in self.models.values())

    def _find(self, pattern: re.Pattern[str]) -> dict[Numbers, str]:
        found: dict[Numbers, str] = {}
        for name in self._listing.files:
            if match := pattern.fullmatch(name):
                numbers = tuple(int(number or 0) for number in match.groups())
                if found.setdefault(numbers, name) != name:
                    raise DamagedError(
                        f"{self._url} holds both {found[numbers]} and {name}, so it mixes two saves under "
                        "one tag. Move the older save's files away."
                    )
        return dict(sorted(found.items()))

    def check_grid(self, found: dict[Numbers, str], dp: int, mp: int, form: str) -> None:
        """Require one file for each rank, and no other. `form` gives the name of a missing one."""
        if stray := [name for (d, m), name in found.items() if d >= dp or m >= mp]:
            raise DamagedError(
                f"{self._url} was saved by {dp} x {mp} data- and model-parallel ranks, but also holds "
                f"{list_some(stray, 3)}, so it mixes two saves under one tag. Move those files away."
            )
        if len(found) < dp * mp:
            first = next((d, m) for d in range(dp) for m in range(mp) if (d, m) not in found)
            others = dp * mp - len(found) - 1
            more = f" and {others} more of its kind" if others else ""
            raise self.incomplete([form.format(dp=first[0], mp=first[1]) + more])

    def incomplete(self, missing: Iterable[str]) -> DamagedError:
        return DamagedError(
            f"{self._url} lacks {list_some(missing, 3)}. Either the save never finished, or each node wrote "
            "to its own disk: copy all nodes' files into one folder, or use another checkpoint."
        )


def is_deepspeed_name(name: str) -> bool:
    return any(form.fullmatch(name) for form in (_MODEL, _ZERO, _LAYER, _EXPERT, _EXPERT_OPTIMIZER))


def read_file(source: Source, path: str) -> Any:
    """What a file holds, with its tensors left in it."""
    archive = Archive(source.store, path)
    # Little else in a file tells whose shards it holds, but torch records the name that it was saved under.
    saved_as = f"{archive.saved_as}.pt"
    if is_deepspeed_name(path) and is_deepspeed_name(saved_as) and _numbers(saved_as) != _numbers(path):
        raise damaged(archive.url, f"it is another rank's or layer's file, saved as {short_repr(saved_as)}")
    source.catalogue.read_files.add(path)
    return read_archive(archive, _CLASSES)


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", name.removeprefix("bf16_"))]


def read_files(source: Source, paths: Collection[str]) -> dict[str, Any]:
    threads = small_read_threads(source.store)
    return dict(zip(paths, run_all(lambda path: read_file(source, path), paths, threads), strict=True))
