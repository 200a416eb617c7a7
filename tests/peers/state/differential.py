"""Compares a run that shardfmt resumes twice with an unbroken one, and with one that torch resumes."""

import io
import random
from collections import defaultdict

import numpy
import torch

import shardfmt as sf
from tests.tensors import bits

STOPS = (3, 7, 10)  # the run is saved and resumed at the first two
OUTCOMES = defaultdict(list)
"""By library and outcome, the names of the cases."""


def seed(number):
    random.seed(number)
    numpy.random.seed(number)
    torch.manual_seed(number)


def through_torch(state, fresh, _path):
    file = io.BytesIO()
    torch.save({key: thing.state_dict() for key, thing in state.items()}, file)
    file.seek(0)
    for key, saved in torch.load(file, weights_only=False).items():
        fresh[key].load_state_dict(saved)


def through_shardfmt(state, fresh, path):
    sf.save(state, path)
    sf.load(fresh, path)


def run(build, step, resume, folder):
    """The bits of the weights at the end of a run. Without `resume` it is unbroken."""
    seed(0)
    state = build()
    for number in range(STOPS[-1]):
        if resume and number in STOPS:
            seed(1000 + number)
            fresh = build()
            resume(state, fresh, folder / str(number))
            state = fresh
        seed(100 + number)
        step(state)
    return [bits(dense(weight)) for weight in state["model"].state_dict().values()]


def dense(tensor):
    return (
        tensor.dequantize() if hasattr(tensor, "qdata") else torch.empty(tensor.shape).copy_(tensor.detach())
    )


def compare(library, name, build, step, folder, cannot_run=(), refused=None):
    """Hold shardfmt to the contract for one case.

    `cannot_run` names the cases that fail by themselves here, and `refused` gives the error of each that
    shardfmt refuses. Both are checked in both directions, so no case drops out unnoticed.
    """
    try:
        unbroken = run(build, step, None, folder)
    except Exception:
        if name not in cannot_run:
            raise
        OUTCOMES[library, "do not run here"].append(name)
        return
    assert name not in cannot_run
    try:
        torch_is_exact = run(build, step, through_torch, folder) == unbroken
    except Exception:
        torch_is_exact = False

    try:
        is_exact = run(build, step, through_shardfmt, folder) == unbroken
    except sf.CheckpointError as error:
        if name not in (refused or {}):
            raise
        assert refused[name] in str(error) and not (folder / str(STOPS[0])).exists()
        OUTCOMES[library, "refused at the save"].append(name)
        return
    assert name not in (refused or {})
    assert is_exact or not torch_is_exact
    outcome = "exact, as with torch" if torch_is_exact else "exact, where torch is not"
    OUTCOMES[library, outcome if is_exact else "inexact, as with torch"].append(name)
