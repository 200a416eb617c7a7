"""The global random number generators."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from shardfmt.errors import warn
from shardfmt.training.wrappers import PerRank


class RandomState(PerRank):
    """The generators of Python, numpy, and torch on the CPU and the current CUDA device.

    They are read at each save and set at each load, so one object serves a whole run.
    """

    def __init__(self, over: str | Sequence[str] | None = None) -> None:
        super().__init__(_Generators(), over)


class _Generators:
    def state_dict(self) -> dict[str, Any]:
        version, words, gaussian = random.getstate()
        return {
            "python": (version, numpy.array(words, "u4"), gaussian),
            "numpy": numpy.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            # Asking for the state would start CUDA in a process that does not use it.
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(_python_state(state))
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.init()  # a lazy start would replay an earlier manual_seed after this state
            torch.cuda.set_rng_state(state["cuda"])
        elif state["cuda"] is not None:
            warn("the CUDA generator's state was saved, but is not restored: this process has no GPU")


def try_global_state(state: Any) -> None:
    """Raises as setting the global generators would, but changes none of them."""
    if not isinstance(state, dict) or not isinstance(state["cuda"], torch.Tensor | None):
        raise TypeError("it was not saved by a RandomState")
    random.Random().setstate(_python_state(state))
    algorithm = getattr(numpy.random, numpy.random.get_state(legacy=False)["bit_generator"])
    numpy.random.RandomState(algorithm(0)).set_state(state["numpy"])
    torch.Generator("cpu").set_state(state["torch"])


def _python_state(state: Mapping[str, Any]) -> tuple[Any, ...]:
    version, words, gaussian = state["python"]
    return version, tuple(words.tolist()), gaussian
