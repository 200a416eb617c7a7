"""The states that are saved: random bits, with the whole tensors kept to check each load against."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard


class Whole(NamedTuple):
    tensor: torch.Tensor
    dim: int | None
    """The dimension that tensor parallelism splits."""

    def shard(self, ranks: int, rank: int) -> torch.Tensor:
        return self.tensor if self.dim is None else self.tensor.chunk(ranks, self.dim)[rank]


Model = dict[str, Whole]
Shapes = dict[str, tuple[tuple[int, ...], int | None]]


def llama_shapes(layers: int = 8) -> Shapes:
    """TinyLlama's sizes: 967 MB in bf16 with eight layers."""
    hidden, kv, inner, vocabulary = 2048, 256, 5632, 32000
    layer: Shapes = {
        "input_layernorm": ((hidden,), None),
        "q_proj": ((hidden, hidden), 0),
        "k_proj": ((kv, hidden), 0),
        "v_proj": ((kv, hidden), 0),
        "o_proj": ((hidden, hidden), 1),
        "post_attention_layernorm": ((hidden,), None),
        "gate_proj": ((inner, hidden), 0),
        "up_proj": ((inner, hidden), 0),
        "down_proj": ((hidden, inner), 1),
    }
    return {
        "embed_tokens.weight": ((vocabulary, hidden), 0),
        **{f"layers.{index}.{name}.weight": form for index in range(layers) for name, form in layer.items()},
        "norm.weight": ((hidden,), None),
        "lm_head.weight": ((vocabulary, hidden), 0),
    }


def small_shapes(count: int = 2000) -> Shapes:
    return {f"block.{index}.weight": ((128, 128), 0) for index in range(count)}


def random_model(shapes: Shapes) -> Model:
    generator = numpy.random.default_rng(0)

    def tensor(shape: tuple[int, ...]) -> torch.Tensor:
        words = generator.integers(0, 1 << 63, math.prod(shape) // 4)
        return torch.from_numpy(words).view(torch.bfloat16).view(shape)

    return {name: Whole(tensor(shape), dim) for name, (shape, dim) in shapes.items()}


class RankShards:
    """This rank's shards of a model at some tp, as plain tensors and as DTensors over the same memory."""

    def __init__(self, model: Model, tp: int | None = None, device: str = "cpu") -> None:
        ranks = dist.get_world_size()
        self.model, self.tp, self.device = model, tp or ranks, device
        self.rank = dist.get_rank() % self.tp
        mesh = init_device_mesh(device, (ranks // self.tp, self.tp), mesh_dim_names=("dp", "tp"))["tp"]
        self.locals = {
            name: whole.shard(self.tp, self.rank).to(device, copy=True, memory_format=torch.contiguous_format)
            for name, whole in model.items()
        }
        placed = {
            name: [Replicate() if whole.dim is None else Shard(whole.dim)] for name, whole in model.items()
        }
        self.state = {
            "model": {name: DTensor.from_local(self.locals[name], mesh, placed[name]) for name in model}
        }

    @cached_property
    def pinned(self) -> torch.Tensor:
        """Host memory that the largest shard fits, for the raw copies from and to a GPU."""
        nbytes = max(tensor.nbytes for tensor in self.locals.values())
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def clear(self) -> None:
        for tensor in self.locals.values():
            tensor.zero_()

    def check(self) -> None:
        for name, whole in self.model.items():
            expected = whole.shard(self.tp, self.rank).view(torch.int16)
            if not torch.equal(self.locals[name].cpu().view(torch.int16), expected):
                raise SystemExit(f"{name} was loaded wrongly")
