"""A trainer in the style of nanotron: plain tensors, tensor parallelism, ZeRO-1 and fp32 master weights.

torchrun --nproc-per-node 4 examples/train_tp_zero.py --tp 2 --dtype bfloat16 --steps 5 --save run
torchrun --nproc-per-node 3 examples/train_tp_zero.py --tp 1 --dtype bfloat16 --resume run/step-5
"""

import torch
import torch.distributed as dist
from llama import SPLITS, VOCABULARY, Llama
from loop import State, Update, adamw, main, whole_state
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

import shardfmt as sf


def parallelize(model: Llama, device_mesh: DeviceMesh) -> tuple[State, Update]:
    mesh = sf.Mesh.from_device_mesh(device_mesh)
    masters = {}
    for name, weight in model.named_parameters():
        layer = name.split(".")[-2]
        rules = [SPLITS[layer]] if layer in SPLITS else []
        layout = mesh.layout(weight.shape, *rules)  # this rank's shard of the weight
        flat = mesh.layout(weight.shape, *rules, sf.Flat("dp", balanced=True))  # and its range of that shard
        weight.data = shard_of(weight.data, layout)
        sf.annotate(weight, layout)
        masters[name] = sf.Shard(weight.data.flatten()[slice(*flat.flat_range)].float().clone(), flat)
    add_collectives(model, device_mesh["tp"])
    optimizer = adamw({name: master.tensor for name, master in masters.items()})

    def update() -> None:
        dp = device_mesh["dp"]
        for name, weight in model.named_parameters():
            gradient = summed(weight.grad.float(), dp).flatten() / dp.size()
            masters[name].tensor.grad = gradient[slice(*masters[name].layout.flat_range)]
        optimizer.step()
        for name, weight in model.named_parameters():
            start, stop = masters[name].layout.flat_range
            gathered = summed(F.pad(masters[name].tensor, (start, weight.numel() - stop)), dp)
            weight.data.copy_(gathered.view_as(weight))

    return whole_state(model, optimizer, sf.OptimizerState(optimizer, masters, masters=True)), update


def shard_of(whole: torch.Tensor, layout: sf.Layout) -> torch.Tensor:
    local = whole.new_zeros(layout.local_shape)
    for pair in layout.pairs:
        local[pair.local_slices] = whole[pair.global_slices]
    return local


# The rest is tensor parallelism, and has nothing to do with checkpoints.


def summed(tensor: torch.Tensor, axis: DeviceMesh) -> torch.Tensor:
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=axis.get_group())
    return total


def add_collectives(model: Llama, tp: DeviceMesh) -> None:
    rows = len(model.head.weight)
    first = rows * tp.get_local_rank()

    def enter(x: torch.Tensor) -> torch.Tensor:  # the gradient is summed over the ranks
        x = x.view_as(x)
        x.register_hook(lambda gradient: summed(gradient, tp))
        return x

    def leave(x: torch.Tensor) -> torch.Tensor:  # the value is
        return summed(x, tp) + (x - x.detach())

    def embed(tokens: torch.Tensor) -> torch.Tensor:
        mine = (first <= tokens) & (tokens < first + rows)
        return leave(F.embedding((tokens - first) * mine, model.embedding.weight) * mine[..., None])

    def logits(_module: nn.Module, _inputs: object, part: torch.Tensor) -> torch.Tensor:
        return leave(F.pad(part, (first, rows * (tp.size() - 1) - first)))[..., :VOCABULARY]

    model.embedding.forward = embed
    model.head.register_forward_hook(logits)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and SPLITS[name.split(".")[-1]].dim == 0:
            module.register_forward_pre_hook(lambda _module, inputs: enter(inputs[0]))
        elif isinstance(module, nn.Linear):
            module.register_forward_hook(lambda _module, _inputs, output: leave(output))


if __name__ == "__main__":
    main(parallelize)
