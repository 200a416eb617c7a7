"""The sizes of compressed and incremental saves, and the codec's speed, on a model that is really trained."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

import shardfmt as sf
from shardfmt.engine.tensors import memory_of
from shardfmt.format.block_codec import decode_block, encode_block
from shardfmt.format.catalogue import BLOCK_BYTES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADER = "| Work | Result | Beside |\n|---|--:|---|"

_STEPS, _TOKENS, _TRAINED_LAYERS = 50, 96, 2
_RATE = 1e-5

Tensors = dict[str, torch.Tensor]


class _Training:
    """Mixed-precision AdamW on the last layers of the model, on the text of Python's own documentation."""

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
        self._model.model.layers[-_TRAINED_LAYERS:].requires_grad_(True)
        self._tokens = AutoTokenizer.from_pretrained(MODEL)(
            "\n".join(topics.values())[:40_000], return_tensors="pt"
        )
        self._trained = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        torch.manual_seed(0)
        self.masters = {name: _with_random_low_bits(each) for name, each in self._trained.items()}
        self._optimizer = torch.optim.AdamW(self.masters.values(), _RATE, betas=(0.9, 0.95))
        self._steps = 0

    def step(self) -> None:
        batch = self._tokens["input_ids"][:, self._steps * _TOKENS : (self._steps + 1) * _TOKENS]
        self._model(batch, labels=batch).loss.backward()
        for name, weight in self._trained.items():
            self.masters[name].grad, weight.grad = weight.grad.bfloat16().float(), None
        self._optimizer.step()
        for name, weight in self._trained.items():
            weight.data.copy_(self.masters[name].bfloat16())
        self._steps += 1

    def weights(self, trained_only: bool) -> Tensors:
        named = self._trained.items() if trained_only else self._model.named_parameters()
        return {name: weight.detach().bfloat16() for name, weight in named}

    def moments(self, key: str) -> Tensors:
        return {name: self._optimizer.state[master][key] for name, master in self.masters.items()}


def _with_random_low_bits(weight: torch.Tensor) -> torch.Tensor:
    """A master that rounds to the bf16 weight, and lies anywhere within that step, as after long training."""
    noise = torch.randint(-(1 << 15) + 1, 1 << 15, weight.shape, dtype=torch.int32)
    bits = weight.detach().view(torch.int32)
    return torch.where(weight == 0, bits, bits + noise).view(torch.float32)


def _raw_bytes(state: dict[str, Tensors]) -> int:
    return sum(tensor.nbytes for tensors in state.values() for tensor in tensors.values())


def _stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _check(path: Path, state: dict[str, Tensors]) -> None:
    checkpoint = sf.open(path)
    for key, tensors in state.items():
        for name, tensor in tensors.items():
            if not torch.equal(checkpoint.read(f"{key}/{name}"), tensor):
                raise SystemExit(f"{key}/{name} was saved wrongly")


def _compressed(title: str, state: dict[str, Tensors], root: Path) -> str:
    sf.save(state, root / "shardfmt", compress=True)
    _check(root / "shardfmt", state)
    dcp.save(
        state, storage_writer=dcp.FileSystemWriter(root / "dcp", _extensions=[ZStandard()]), no_dist=True
    )
    ours, theirs = (_stored_bytes(root / name) / _raw_bytes(state) for name in ("shardfmt", "dcp"))
    return f"| {title} | {ours:.1%} of raw | DCP with zstd: {theirs:.1%} |"


def _second_save(first: dict[str, Tensors], second: dict[str, Tensors], run: Path) -> int:
    """The bytes that a second incremental save adds to the run."""
    with sf.CheckpointManager(run, compress=True, incremental=True) as manager:
        manager.save(1, first)
        before = _stored_bytes(run)
        manager.save(2, second)
    _check(run, second)
    return _stored_bytes(run) - before


def _speed(work: Callable[[], Any], nbytes: int) -> str:
    """GB for each second of CPU, at the best of five."""
    seconds = []
    for _ in range(5):
        started = time.process_time()
        work()
        seconds.append(time.process_time() - started)
    return f"{nbytes / min(seconds) / 1e9:.2f}"


def _codec(title: str, tensors: Tensors) -> str:
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
    memory, itemsize = memory_of(flat), flat.element_size()
    blocks = [memory[start : start + BLOCK_BYTES] for start in range(0, len(memory), BLOCK_BYTES)]
    coded = [(*encode_block(block, itemsize), len(block)) for block in blocks]

    def encode() -> None:
        for block in blocks:
            encode_block(block, itemsize)

    def decode() -> None:
        for method, stored, nbytes in coded:
            decode_block(method, stored, nbytes, itemsize)

    speeds = f"{_speed(encode, flat.nbytes)}; {_speed(decode, flat.nbytes)}"
    return f"| Coding; decoding {title} | {speeds} GB/s a core | |"


def rows(root: Path) -> Iterator[str]:
    training = _Training()
    for _ in range(_STEPS):
        training.step()
    model, trained = {"model": training.weights(False)}, {"model": training.weights(True)}
    optimizer = {
        "masters": training.masters,
        "m": training.moments("exp_avg"),
        "v": training.moments("exp_avg_sq"),
    }
    yield _compressed("bf16 weights", model, root / "weights")
    yield _compressed("Weights, masters and moments", {**trained, **optimizer}, root / "all")
    yield _codec("bf16", trained["model"])
    yield _codec("fp32", training.masters)

    training.step()
    later = {"model": training.weights(True)}
    changed = sum(int((later["model"][name] != old).sum()) for name, old in trained["model"].items())
    share = changed / sum(tensor.numel() for tensor in trained["model"].values())
    added = _second_save(trained, later, root / "one step") / _raw_bytes(later)
    title = f"Weights after one more step, of which {share:.2%} changed"
    yield f"| {title} | {added:.2%} of raw | Index and value: {3 * share:.2%} |"

    # The hardest case for a frozen base: nothing of the trained tensors is left.
    replaced = {name: torch.randn_like(weight) for name, weight in trained["model"].items()}
    added = _second_save(model, {"model": {**model["model"], **replaced}}, root / "frozen") / _raw_bytes(
        model
    )
    own = _raw_bytes(trained) / _raw_bytes(model)
    yield f"| A second save with a frozen base | {added:.2%} of raw | The trained tensors: {own:.2%} |"
