"""States of an unusual make: very many tensors, or one large numpy array. Each function runs on one rank."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

import shardfmt as sf
from tools.benchmark.files import remove
from tools.benchmark.measure import Case, Contender, alternate


def _save_and_load(state: dict[str, Any], folder: Path) -> dict[str, Contender]:
    sf.save(state, folder / "kept")
    return {
        "save": Contender(partial(sf.save, state, folder / "new"), before=partial(remove, folder / "new")),
        "load": Contender(partial(sf.load, state, folder / "kept")),
    }


def many_tensors(title: str, count: int, root: Path, repeats: int) -> Case:
    state = {"model": {f"experts.{index}.weight": torch.full((8, 8), float(index)) for index in range(count)}}
    return Case(title, alternate(_save_and_load(state, root), repeats))


def large_array(title: str, nbytes: int, root: Path, repeats: int) -> Case:
    array = numpy.random.default_rng(0).integers(0, 1 << 62, nbytes // 8)
    kinds: dict[str, Callable[[Any], Any]] = {"array": numpy.copy, "tensor": torch.tensor}
    contenders = {
        f"{action}, as {kind}": contender
        for kind, convert in kinds.items()
        for action, contender in _save_and_load({"order": convert(array)}, root / kind).items()
    }
    return Case(title, alternate(contenders, repeats))
