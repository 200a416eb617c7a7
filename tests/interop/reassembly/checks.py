"""What must hold of every DeepSpeed and Megatron checkpoint, given its right tensors by name."""

import torch

import shardfmt as sf
from tests.tensors import assert_same, shard_of


def assert_reads(path, expected, only=""):
    """The checkpoint has just these tensors, among those whose names start with `only`."""
    checkpoint = sf.open(path)
    assert {name for name in checkpoint.tensors if name.startswith(only)} == set(expected)
    for name, tensor in expected.items():
        assert_same(checkpoint.read(name), tensor, name)
    return checkpoint


def assert_loads(path, expected):
    """The last of three ranks loads its columns of each tensor."""
    state, wanted = {}, []
    for name, whole in expected.items():
        *parents, key = name.split("/")
        node = state
        for parent in parents:
            node = node.setdefault(parent, {})
        rules = [sf.Split("tp", whole.ndim - 1, balanced=True)] if whole.ndim else []
        layout = sf.Mesh(tp=3).layout(whole.shape, *rules, rank=2)
        local = torch.zeros(layout.shape, dtype=whole.dtype)
        node[key] = sf.Shard(local, layout)
        wanted.append((local, shard_of(whole, layout), name))
    sf.load(state, path, allow_unused=True)
    for local, shard, name in wanted:
        assert_same(local, shard, name)


def assert_exact(path, expected, output, only="", **sizes):
    """Exact as read, as loaded, and as resharded to `sizes` in `output`. Returns the open checkpoint."""
    checkpoint = assert_reads(path, expected, only)
    assert_loads(path, expected)
    sf.reshard(path, output, **sizes)
    resharded = assert_reads(output, expected, only)
    assert set(resharded.values) == set(checkpoint.values)
    sf.verify(path)
    return checkpoint


def settings_by_parameter(checkpoint):
    return checkpoint.values["optimizer/param_groups"].by_parameter()


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def edit(path, change):
    """Saves a file again after `change` has been applied to what it holds."""
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def trained(shapes, dtype=torch.bfloat16, seed=0):
    """Random weights with their masters and moments, under the names that shardfmt gives them."""
    generator = torch.Generator().manual_seed(seed)
    state = {}
    for name, shape in shapes.items():
        for key in ("master", "exp_avg", "exp_avg_sq"):
            state[f"optimizer/state/{name}/{key}"] = torch.randn(shape, generator=generator)
        state[f"model/{name}"] = state[f"optimizer/state/{name}/master"].to(dtype)
    return state


def weights_of(expected):
    return {name: tensor for name, tensor in expected.items() if name.startswith("model/")}
