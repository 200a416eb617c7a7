import shutil

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardfmt as sf
from shardfmt.interop.detect import open_whole
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

RANKS = 6
GRID = random_tensor((5, 7), torch.bfloat16)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(4, 14), torch.nn.Linear(14, 2), torch.nn.Linear(2, 7, bias=False)
    )


def save_fsdp2_over_tp(rank, folder, mesh):
    """As verl names its files. Seven rows over dp 3 x tp 2 are those of which DCP loses one."""
    model = network()
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel()}
    fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
    for parameter in model.parameters():
        parameter.grad = 2 * parameter.detach()
    optimizer.step()
    extra = {"scheduler": {"last_epoch": 1}, "rng": {"cpu": torch.full((3,), rank, dtype=torch.uint8)}}
    for name, state in {
        "model": model.state_dict(),
        "optim": optimizer.state_dict(),
        "extra_state": extra,
    }.items():
        torch.save(state, folder / f"{name}_world_size_{RANKS}_rank_{rank}.pt")


def save_fsdp1(rank, folder, kind):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(model, kind):
        torch.save(model.state_dict(), folder / f"rank{rank}.pt")


def save_placements(rank, folder, mesh):
    grid = distribute_tensor(GRID, mesh, [Shard(1), Shard(0)], src_data_rank=None)
    state = {
        "grid": grid,
        "tied": grid,
        "replicated": distribute_tensor(GRID, mesh, [Replicate(), Shard(1)], src_data_rank=None),
        "plain": GRID,
        "partial": DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()]),
        "unlike": DTensor.from_local(torch.full((2,), rank), mesh["dp"], [Shard(0)]),
        "large": torch.full((1 << 19,), rank),
    }
    torch.save({"state": state, "step": 3, "loader": {"seen": rank}}, folder / f"ckpt-rank-{rank}-of-6.pth")


def save_all(rank, root):
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    save_fsdp2_over_tp(rank, root / "fsdp2", mesh)
    save_placements(rank, root / "placements", mesh)
    save_fsdp1(rank, root / "fsdp1", StateDictType.SHARDED_STATE_DICT)
    save_fsdp1(rank, root / "flat", StateDictType.LOCAL_STATE_DICT)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name in ("fsdp2", "placements", "fsdp1", "flat"):
        (root / name).mkdir()
    run_ranks(RANKS, save_all, root)
    return root


@pytest.mark.parametrize("case", ["fsdp2", "fsdp1"])
def test_shards_join_into_the_unsharded_model(saved, tmp_path, case):
    assert sf.export(saved / case, tmp_path / "out.pt", format="torch").tensors == 5
    exported = torch.load(tmp_path / "out.pt")
    assert exported.keys() == network().state_dict().keys()
    for key, tensor in network().state_dict().items():
        assert_same(exported[key], tensor, key)
    assert "CRC-32" in sf.verify(saved / case).notices[0]


def test_the_optimizer_and_each_ranks_own_state_come_too(saved, tmp_path):
    assert "left behind" not in str(sf.reshard(saved / "fsdp2", tmp_path / "ours").notices)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    sf.load({"model": model, "optimizer": optimizer}, tmp_path / "ours")
    for parameter, original in zip(model.parameters(), network().parameters(), strict=True):
        assert_same(optimizer.state[parameter]["momentum_buffer"], 2 * original.detach())
    values = sf.open(tmp_path / "ours").values
    assert values["extra_state/scheduler"] == {"last_epoch": 1}
    assert [state.tolist() for state in values["extra_state/rng/cpu"].values()] == [
        [r] * 3 for r in range(RANKS)
    ]


def test_nothing_is_taken_from_one_rank_that_differs_on_another(saved):
    checkpoint = sf.open(saved / "placements")
    assert set(checkpoint.tensors) == {"state/grid", "state/tied", "state/replicated", "state/plain"}
    for name in checkpoint.tensors:
        assert_same(checkpoint.read(name), GRID, name)
    assert checkpoint.aliases == {"state/tied": "state/grid"}
    assert checkpoint.values["step"] == 3
    assert checkpoint.values["loader"] == {(rank,): {"seen": rank} for rank in range(RANKS)}
    for name, reason in {
        "partial": "Partial",
        "unlike": "different values",
        "large": "differs between",
    }.items():
        with pytest.raises(sf.UnsupportedError, match=reason):
            checkpoint.read(f"state/{name}")


def test_flat_parameters_are_not_taken_for_weights(saved, tmp_path):
    with pytest.raises(sf.UnsupportedError, match="LOCAL_STATE_DICT"):
        sf.open(saved / "flat").read("model/_flat_param")


@pytest.mark.parametrize(
    ("case", "file"),
    [("fsdp2", "optim_world_size_6_rank_5.pt"), ("fsdp1", "rank2.pt"), ("fsdp1", "rank4.pt rank5.pt")],
)
def test_a_missing_rank_is_damage(saved, tmp_path, case, file):
    folder = shutil.copytree(saved / case, tmp_path / "copy")
    for name in file.split():
        (folder / name).unlink()
    with pytest.raises(sf.DamagedError, match="rank"):
        sf.open(folder)


@pytest.mark.parametrize("file", ["fsdp2/model_world_size_6_rank_0.pt", "fsdp1/rank0.pt"])
def test_one_ranks_file_is_known_by_its_content(saved, tmp_path, file):
    alone = shutil.copy(saved / file, tmp_path / "model.pt")
    assert "one rank's shards" in sf.open(alone).notices[0]
    with pytest.raises(sf.UsageError, match="not a whole checkpoint"):
        open_whole(alone)


def test_plain_tensors_are_a_model_only_if_the_ranks_agree(tmp_path):
    for rank in range(2):
        torch.save({"w": GRID, "running_mean": torch.full((2,), rank / 2)}, tmp_path / f"model_rank{rank}.pt")
    assert_same(sf.open(tmp_path).read("model/w"), GRID)
    assert open_whole(tmp_path / "model_rank1.pt").catalogue.notices == []
    torch.save({"w": GRID.flip(0)}, tmp_path / "model_rank1.pt")
    with pytest.raises(sf.UnsupportedError, match="nothing says where each belongs"):
        sf.open(tmp_path)
    with pytest.raises(sf.UsageError, match="not a whole checkpoint"):
        open_whole(tmp_path / "model_rank1.pt")


@pytest.mark.parametrize("names", [("model_0.pt", "model_1.pt"), ("lora_rank8.pt", "lora_rank16.pt")])
def test_other_numbers_are_not_taken_for_ranks(tmp_path, names):
    for number, name in enumerate(names):
        torch.save({"w": torch.full((2,), float(number))}, tmp_path / name)
    with pytest.raises(sf.NotFoundError, match="name that file"):
        sf.open(tmp_path)
    assert sf.open(tmp_path / names[1]).notices == []
