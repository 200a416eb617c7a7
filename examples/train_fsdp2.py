"""A trainer with FSDP2, and with `--tp` torch's tensor parallelism under it.

torchrun --nproc-per-node 2 examples/train_fsdp2.py --steps 5 --save run
torchrun --nproc-per-node 6 examples/train_fsdp2.py --tp 2 --resume run/step-5
"""

from llama import SPLITS, Llama
from loop import State, Update, adamw, main, whole_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardfmt as sf


def parallelize(model: Llama, device_mesh: DeviceMesh) -> tuple[State, Update]:
    columns, rows = ColwiseParallel(), RowwiseParallel()
    for block in model.layers.values():
        if device_mesh["tp"].size() > 1:
            plan = {"qkv": columns, "out": rows, "gate_up": columns, "down": rows}
            parallelize_module(block, device_mesh["tp"], plan)
        fully_shard(block, mesh=device_mesh["dp"])
    fully_shard(model, mesh=device_mesh["dp"])

    # A DTensor describes itself, but for one thing: that each tp rank holds a part of each fused chunk.
    mesh = sf.Mesh.from_device_mesh(device_mesh)
    for block in model.layers.values():
        for fused in ("qkv", "gate_up"):
            weight = block.get_submodule(fused).weight
            sf.annotate(weight, mesh.layout(weight.shape, SPLITS[fused], sf.Split("dp", 0)))

    optimizer = adamw(dict(model.named_parameters()))
    return whole_state(model, optimizer), optimizer.step


if __name__ == "__main__":
    main(parallelize)
