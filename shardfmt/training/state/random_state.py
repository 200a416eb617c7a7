"""The global random number generators. Their stored form is in spec/values.md."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from shardfmt import torch_compat
from shardfmt.errors import warn
from shardfmt.training.state.wrappers import PerRank

_HOST_GENERATORS = ("python", "numpy", "torch")


class RandomState(PerRank):
    """The global generators of Python, numpy, and torch on the CPU and on the current accelerator.

    They are read at each save and set at each load, so one object serves a whole run.

    Args:
        over: The mesh axes that they vary over, as for `PerRank`.

    Example:
        >>> state = {"rng": sf.RandomState()}
        >>> _ = sf.save(state, "step-1")
        >>> first = torch.rand(2)
        >>> _ = sf.load(state, "step-1")
        >>> torch.equal(torch.rand(2), first)
        True
    """

    def __init__(self, over: str | Sequence[str] | None = None) -> None:
        super().__init__(_Generators(), over)


class _Generators:
    def state_dict(self) -> dict[str, Any]:
        version, words, gaussian = random.getstate()
        state = {
            "python": (version, numpy.array(words, "u4"), gaussian),
            "numpy": numpy.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "cuda": None,  # release 1.0 needs this key
        }
        for kind in _device_kinds():
            module = torch.get_device_module(kind)
            # Asking for the state would start a device in a process that does not use it.
            is_started = (
                module.is_initialized() if hasattr(module, "is_initialized") else module.is_available()
            )
            if is_started:
                state[kind] = module.get_rng_state()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(_python_state(state))
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for kind, saved in state.items():
            if kind not in _HOST_GENERATORS and saved is not None:
                _set_device_state(kind, saved)


def _device_kinds() -> set[str]:
    return {"cuda", torch_compat.accelerator_kind() or "cuda"}


def _set_device_state(kind: str, saved: torch.Tensor) -> None:
    if kind not in _device_kinds() or not torch.get_device_module(kind).is_available():
        warn(f"the {kind.upper()} generator's state was saved, but is not restored: there is no such device")
        return
    module = torch.get_device_module(kind)
    if hasattr(module, "init"):
        module.init()  # a lazy start would replay an earlier manual_seed after this state
    module.set_rng_state(saved)


def try_global_state(state: Any) -> None:
    """Raises as setting the global generators would, but changes none of them."""
    if not isinstance(state, dict) or "cuda" not in state:
        raise TypeError("it was not saved by a RandomState")
    for kind in state.keys() - _HOST_GENERATORS:
        if not isinstance(kind, str) or not isinstance(state[kind], torch.Tensor | None):
            raise TypeError("it was not saved by a RandomState")
    random.Random().setstate(_python_state(state))
    algorithm = getattr(numpy.random, numpy.random.get_state(legacy=False)["bit_generator"])
    numpy.random.RandomState(algorithm(0)).set_state(state["numpy"])
    torch.Generator("cpu").set_state(state["torch"])


def _python_state(state: Mapping[str, Any]) -> tuple[Any, ...]:
    version, words, gaussian = state["python"]
    return version, tuple(words.tolist()), gaussian
