"""DTensors on dp 3 x tp 2, where uneven sizes tell the readings of a strided shard apart."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same

needs_new_torch = pytest.mark.skipif(torch.__version__ < "2.10", reason="older torch cannot build this case")

ROWS = (1, 5, 6, 7, 13, 50_257)
PLACEMENTS = {
    "strided": (_StridedShard(0, split_factor=2), Shard(0)),
    "nested": (Shard(0), Shard(0)),
    "crossed": (Shard(1), Shard(0)),
    "replicated": (Replicate(), Shard(0)),
}


def numbered(rows, columns=2):
    """torch's own sharding puts each number somewhere, and the numbers say where each came from."""
    return torch.arange(1.0, 1 + rows * columns).view(rows, columns)


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data.copy_(weight)
    return layer


def uneven_state(mesh, scale):
    model, tensors = nn.ModuleDict(), {}
    for rows in ROWS:
        whole = numbered(rows) * scale
        for name, style in (("column", ColwiseParallel), ("row", RowwiseParallel)):
            model[f"{name}{rows}"] = parallelize_module(
                linear(whole), mesh["tp"], style(), src_data_rank=None
            )
        model[f"plain{rows}"] = linear(whole)
        for name, placements in PLACEMENTS.items():
            tensors[f"{name}{rows}"] = distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)
    for layer in model.values():
        fully_shard(layer, mesh=mesh["dp"])
    masters = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer = torch.optim.SGD(masters.values(), momentum=0.9)
    if scale:
        optimizer.state.update({master: {"momentum_buffer": master.clone()} for master in masters.values()})
    return {
        "model": model,
        "tensors": tensors,
        "optimizer": sf.OptimizerState(optimizer, masters, masters=True),
    }


def locals_of(state):
    sgd = state["optimizer"].optimizer
    moments = [sgd.state[master]["momentum_buffer"] for master in sgd.param_groups[0]["params"]]
    tensors = [*state["model"].parameters(), *state["tensors"].values(), *sgd.state, *moments]
    return [tensor.to_local() for tensor in tensors]


@needs_new_torch
def test_uneven_and_strided_shards(tmp_path):
    def save_and_load(_rank):
        mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
        saved, resumed = uneven_state(mesh, 1), uneven_state(mesh, 0)
        sf.save(saved, tmp_path)
        sf.load(resumed, tmp_path)
        for actual, expected in zip(locals_of(resumed), locals_of(saved), strict=True):
            assert_same(actual, expected)

    run_ranks(6, save_and_load)
    checkpoint = sf.open(tmp_path)
    assert len(checkpoint.tensors) == len(ROWS) * (3 * 3 + len(PLACEMENTS))
    assert (checkpoint.metadata.dp, checkpoint.metadata.tp) == (3, 2)
    for name, tensor in checkpoint.tensors.items():
        assert_same(checkpoint.read(name), numbered(tensor.shape[0]), name)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot flatten a sharded dimension")
def test_a_strided_shard_that_is_not_one_box(tmp_path):
    sf.save({"x": torch.arange(24.0)}, tmp_path / "whole")

    def load_and_save(rank):
        mesh = init_device_mesh("cpu", (4,))
        viewed = distribute_tensor(torch.zeros(3, 8), mesh, [Shard(1)]).view(24)
        sf.load({"x": viewed}, tmp_path / "whole")
        assert viewed.to_local().tolist() == [2 * rank + offset for offset in (0, 1, 8, 9, 16, 17)]
        sf.save({"x": viewed}, tmp_path / "viewed")

    run_ranks(4, load_and_save)
    assert_same(sf.open(tmp_path / "viewed").read("x"), torch.arange(24.0))


class Detaching(nn.Linear):
    def state_dict(self):
        return super().state_dict()


@pytest.mark.parametrize("kind", [nn.Linear, Detaching])
def test_fused_qkv_annotated_on_a_dtensor_from_tp_2_to_4(tmp_path, kind):
    whole, chunks = numbered(16), (8, 4, 4)

    def attention(rank, tp, saving):
        local = torch.cat([chunk.chunk(tp)[rank] for chunk in whole.split(chunks)])
        mesh, model = init_device_mesh("cpu", (tp,)), kind(2, 16, bias=False)
        model.weight = nn.Parameter(DTensor.from_local(local * saving, mesh, [Shard(0)]))
        sf.annotate(model.weight, sf.Mesh(tp=tp).layout((16, 2), sf.Split("tp", 0, chunks)))
        (sf.save if saving else sf.load)({"model": model}, tmp_path)
        assert_same(model.weight.to_local(), local)

    run_ranks(2, attention, 2, True)
    assert_same(sf.open(tmp_path).read("model/weight"), whole)
    run_ranks(4, attention, 4, False)


def test_what_placements_cannot_describe_is_refused(tmp_path):
    def refuse(rank):
        mesh = init_device_mesh("cpu", (2,))
        with pytest.raises(sf.UsageError, match="gradient: it is a Partial DTensor"):
            sf.save({"gradient": DTensor.from_local(torch.ones(3), mesh, [Partial()])}, tmp_path)
        odd = DTensor.from_local(torch.ones(1 + 4 * rank), mesh, [Shard(0)], shape=(6,), stride=(1,))
        with pytest.raises(sf.UsageError, match=r"odd: .*annotate it"):
            sf.save({"odd": odd}, tmp_path)

    run_ranks(2, refuse)
    assert not (tmp_path / "manifest.json").exists()


@needs_new_torch
def test_stages_on_submeshes_built_on_the_meta_device(tmp_path):
    sf.save({"model": nn.Sequential(linear(numbered(5)), linear(numbered(7)))}, tmp_path / "whole")

    def stage(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        rows = (5, 7)[rank // 2]
        model = nn.ModuleDict({str(rank // 2): nn.Linear(2, rows, bias=False, device="meta")})
        layer = fully_shard(model[str(rank // 2)], mesh=mesh["dp"])
        with pytest.raises(sf.UsageError, match="to_empty"):
            sf.load({"model": model}, tmp_path / "whole")
        sf.load({"model": model.to_empty(device="cpu")}, tmp_path / "whole")
        assert_same(layer(torch.eye(2)).T, numbered(rows))
        sf.save({"model": model}, tmp_path / "stages")  # FSDP2 still holds the whole weight here

    run_ranks(4, stage)
    assert sf.open(tmp_path / "stages").metadata.mesh == {"pp": 2, "dp": 2}
    assert_same(sf.open(tmp_path / "stages").read("model/1.weight"), numbered(7))


def test_fsdp2_over_tp_on_every_version_of_torch(tmp_path):
    def build(mesh, scale):
        model = nn.Sequential(linear(numbered(8, 4) * scale), linear(numbered(4, 8) * scale))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["dp"])

    def save_and_load(_rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        sf.save({"model": build(mesh, 1)}, tmp_path)
        other = init_device_mesh("cpu", (1, 4), mesh_dim_names=("dp", "tp"))
        sf.load({"model": (resumed := build(other, 0))}, tmp_path)
        assert_same(resumed[0].weight.to_local(), numbered(8, 4).chunk(4)[_rank])

    run_ranks(4, save_and_load)
    assert_same(sf.open(tmp_path).read("model/0.weight"), numbered(8, 4))
    assert_same(sf.open(tmp_path).read("model/1.weight"), numbered(4, 8))


def test_a_packed_weight_under_fsdp2_is_refused_until_it_is_annotated(tmp_path):
    def save(rank):
        mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), linear(numbered(8))
        local = torch.cat([half.chunk(2)[rank % 2] for half in numbered(8).chunk(2)])
        model.weight = nn.Parameter(DTensor.from_local(local, mesh["tp"], [_StridedShard(0, split_factor=2)]))
        fully_shard(model, mesh=mesh["dp"])
        with pytest.raises(sf.UsageError, match="FSDP2 shards a packed weight"):
            sf.save({"model": model}, tmp_path)
        rules = sf.Split("tp", 0, chunks=(4, 4)), sf.Split("dp", 0)
        sf.annotate(model.weight, sf.Mesh.from_device_mesh(mesh).layout((8, 2), *rules))
        sf.save({"model": model}, tmp_path)

    run_ranks(4, save)
    assert_same(sf.open(tmp_path).read("model/weight"), numbered(8))


@needs_new_torch
def test_a_shard_order_is_followed(tmp_path):
    def save(rank):
        from torch.distributed.tensor._dtensor_spec import ShardOrderEntry

        mesh = init_device_mesh("cpu", (2, 2))
        local = numbered(8).chunk(2)[rank % 2].chunk(2)[rank // 2]  # the second axis splits first
        tensor = DTensor.from_local(local, mesh, [Shard(0), Shard(0)])
        tensor._spec.shard_order = (ShardOrderEntry(0, (1, 0)),)
        assert_same(tensor.full_tensor(), numbered(8))
        sf.save({"x": tensor}, tmp_path)

    run_ranks(4, save)
    assert_same(sf.open(tmp_path).read("x"), numbered(8))
