"""The examples' Llama under each kind of parallelism, and a gather that knows nothing of layouts."""

import functools
from collections import defaultdict

import loop
import torch
import torch.distributed as dist
import train_fsdp2
import train_tp_zero
from llama import KV_WIDTH, VOCABULARY, WIDTH, Llama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

import shardfmt as sf
from tests.tensors import assert_same

device_mesh = functools.cache(init_device_mesh)  # only ever called in ranks, which share no cache


def plain(model, _mesh):
    optimizer = loop.adamw(dict(model.named_parameters()))
    return loop.whole_state(model, optimizer), optimizer.step


def zero_redundancy(model, _mesh):
    groups = loop.adamw(dict(model.named_parameters())).param_groups
    optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)
    return loop.whole_state(torch.nn.parallel.DistributedDataParallel(model), optimizer), optimizer.step


def hsdp(model, _mesh):
    fully_shard(model, mesh=device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard")))
    return plain(model, None)


class Pipeline:
    """Two stages with the embedding tied across them. They order their groups differently."""

    def __init__(self, dropout=0.0):
        self.mesh, self.last = sf.Mesh(pp=2), dist.get_rank() == 1
        torch.manual_seed(0)
        self.model = model = Llama(dropout)
        torch.manual_seed(1 + dist.get_rank())
        if self.last:
            del model.embedding, model.layers["0"]
            self.tied = sf.annotate(model.head.weight, tied_to="embedding.weight")
        else:
            del model.layers["1"], model.norm, model.head
            self.tied = model.embedding.weight
        groups = loop.adamw(dict(model.named_parameters())).param_groups
        self.state = loop.whole_state(model, torch.optim.AdamW(groups[:: -1 if self.last else 1]))

    def step(self):
        model, tokens = self.model, loop.next_batch(self.state["progress"])
        passed, loss = torch.empty(loop.BATCH, loop.LENGTH - 1, WIDTH), torch.zeros(())
        if self.last:
            dist.recv(passed, 0)
            logits = model.head(model.norm(model.layers["1"](passed.requires_grad_())))
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            dist.send(passed.grad, 0)
        else:
            hidden = model.layers["0"](model.embedding(tokens[:, :-1]))
            dist.send(hidden.detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        dist.all_reduce(self.tied.grad)
        self.state["optimizer"].step()
        self.state["scheduler"].step()
        model.zero_grad()
        dist.broadcast(loss.detach(), 1)
        return loss.item()


# The number of ranks, tp, and how the model is divided.
MESHES = {
    "tp2-dp2-zero1": (4, 2, train_tp_zero.parallelize),
    "tp4": (4, 4, train_tp_zero.parallelize),
    "dp3-zero1": (3, 1, train_tp_zero.parallelize),
    "pp2": (2, 1, None),
    "fsdp3-tp2": (6, 2, train_fsdp2.parallelize),
    "hsdp": (4, 1, hsdp),
    "ddp-zero-redundancy": (2, 1, zero_redundancy),
    "one-process": (1, 1, plain),
}


def start(mesh, **options):
    _, tp, parallelize = MESHES[mesh]
    loop.init_device_mesh = device_mesh
    return Pipeline(**options) if parallelize is None else loop.Run(parallelize, tp, **options)


def local_parts(run):
    """This rank's tensors by parameter and key, each with its tp index and its place within that shard."""
    model, optimizer = run.state["model"], run.state["optimizer"]
    dp, tp = (0, 0) if isinstance(run, Pipeline) else run.mesh.get_coordinate()
    parts = {}
    for given, weight in getattr(model, "module", model).named_parameters():
        name, index = given.replace("head.", "embedding."), 0
        if isinstance(optimizer, sf.OptimizerState):
            master = optimizer.parameters[given].tensor
            parts[name, "weight"] = (tp, 0, weight.detach().clone())
            index, tensors = dp, {"master": master, **optimizer.optimizer.state.get(master, {})}
        else:
            tensors = {"weight": weight, **getattr(optimizer, "optim", optimizer).state.get(weight, {})}
        if isinstance(weight, DTensor):
            index = weight.device_mesh.get_local_rank(
                "dp_shard" if weight.placements[0].is_replicate() else "dp"
            )
        split = "norm" not in name and not (isinstance(weight, DTensor) and "embedding" in name)
        for key, tensor in tensors.items():
            local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()
            parts[name, key] = (0, 0, local) if key == "step" else (tp * split, index, local)
        if not split:
            parts[name, "weight"] = (0, *parts[name, "weight"][1:])
    return parts


def gather(ranks):
    """Whole tensors from every rank's `local_parts`, by cat and chunk alone. Replicas must be equal."""
    grids = defaultdict(lambda: defaultdict(dict))
    for parts in ranks:
        for label, (tp, index, tensor) in parts.items():
            assert_same(grids[label][tp].setdefault(index, tensor), tensor, label)
    shards = {
        label: [_joined([row[index] for index in sorted(row)]) for _, row in sorted(grid.items())]
        for label, grid in grids.items()
    }
    return {
        (name, key): found[0]
        if key == "step"
        else _whole(name, [shard.view(shards[name, "weight"][0].shape) for shard in found])
        for (name, key), found in shards.items()
    }


def _joined(parts):
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _whole(name, shards):
    layer, tp = name.split(".")[-2], len(shards)
    if layer in ("qkv", "gate_up"):
        sizes = [WIDTH // tp, KV_WIDTH // tp, KV_WIDTH // tp] if layer == "qkv" else len(shards[0]) // 2
        chunks = zip(*(shard.split(sizes) for shard in shards), strict=True)
        return torch.cat([part for chunk in chunks for part in chunk])
    whole = torch.cat(shards, 1 if layer in ("out", "down") else 0)
    assert not whole[VOCABULARY:].any(), "padding is zero"
    return whole[:VOCABULARY]
