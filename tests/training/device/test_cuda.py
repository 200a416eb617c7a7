"""Each test runs in a process of its own, since one that has started CUDA cannot fork ranks."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardfmt as sf
from shardfmt.training.save import staging
from shardfmt.training.session import release_memory
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor
from tests.training.small import assert_go_on_alike, network, train

# torch.cuda.is_available() would start the driver in this process, and break it for forked children.
GPUS = torch.cuda.device_count() if shutil.which("nvidia-smi") else 0
BUSY_CYCLES = 500_000_000  # some tenths of a second, far longer than it takes to start a copy

pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a CUDA device, and `make gpu`")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_plain_strided_and_padded_tensors_are_exact(tmp_path, dtype):
    def save_and_load(_rank):
        whole = random_tensor((3001, 3000), dtype)  # several windows
        layout = sf.Mesh(tp=1).layout(whole.shape, sf.Split("tp", 0, pad_to=8))
        padded = torch.cat([whole, whole[:7]]).cuda()
        state = {"plain": whole.cuda(), "strided": whole.cuda().T, "padded": sf.Shard(padded, layout)}
        sf.save(state, tmp_path)
        for name, expected in (("plain", whole), ("strided", whole.T), ("padded", whole)):
            assert_same(sf.open(tmp_path).read(name), expected, name)
        state["plain"].view(torch.uint8).zero_()
        state["strided"].T.view(torch.uint8).zero_()
        sf.load(state, tmp_path)
        assert_same(state["plain"].cpu(), whole)
        assert_same(state["strided"].cpu(), whole.T)
        assert not padded[3001:].view(torch.uint8).any()

    run_ranks(1, save_and_load)


def test_pinned_buffers_are_reused(tmp_path):
    def save_and_load(_rank):
        state = {"x": torch.ones(30 << 20, device="cuda")}
        allocations = []
        for _ in range(3):
            sf.save(state, tmp_path, overwrite=True)
            sf.load(state, tmp_path)
            allocations.append(torch.cuda.host_memory_stats()["num_host_alloc"])
        assert 0 < allocations[0] == allocations[-1]

    run_ranks(1, save_and_load)


def test_staging_memory_is_pinned_at_its_size_until_it_is_released(tmp_path):
    def stage(_rank):
        made, make = [], staging.HostMemory
        staging.HostMemory = lambda *key: made.append(make(*key)) or made[-1]
        whole = torch.randn(1025, 1024)
        sf.async_save({"x": whole.cuda()}, tmp_path).result()
        (block,) = made
        assert block.tensor.is_pinned() and block.tensor.nbytes == whole.nbytes
        if (child := os.fork()) == 0:  # as for a DataLoader's worker
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        sf.async_save({"x": -whole.cuda()}, tmp_path, overwrite=True).result()
        release_memory(None)
        assert not block.tensor.is_pinned()
        assert_same(sf.open(tmp_path).read("x"), -whole)

    run_ranks(1, stage)


def test_an_overlapped_save_holds_the_state_before_the_next_step(tmp_path):
    def train_on(_rank):
        model = torch.nn.Sequential(torch.nn.Linear(4096, 16384), torch.nn.BatchNorm1d(16384)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step():
            model(torch.randn(4, 4096, device="cuda")).square().mean().backward()
            optimizer.step()

        for number in range(3):
            step()
            expected = {f"model/{name}": tensor.cpu() for name, tensor in model.state_dict().items()}
            expected["optimizer/state/0.weight/exp_avg"] = optimizer.state[model[0].weight]["exp_avg"].cpu()
            pending = sf.async_save(
                {"model": model, "optimizer": optimizer}, tmp_path / str(number), overlap=True
            )
            step()
            saved = sf.open(pending.result().path)
            for name, tensor in expected.items():
                assert_same(saved.read(name), tensor, name)

    run_ranks(1, train_on)


def test_replicas_on_a_gpu_each_stage_their_share(tmp_path):
    wholes = {f"w{index}": torch.arange(float(1 << 20)) + index for index in range(8)}

    def save(rank):
        sizes, make = [], staging.HostMemory
        staging.HostMemory = lambda nbytes, device: sizes.append(nbytes) or make(nbytes, device)
        state = {name: tensor.cuda() for name, tensor in wholes.items()}
        for name in ("first", "second"):
            sf.async_save(state, tmp_path / name).result()
        state["w3"].add_(rank)
        with pytest.raises(sf.MismatchError, match="w3 differs"):
            sf.async_save(state, tmp_path / "third").result()
        return sizes[-1]

    assert run_ranks(2, save) == [16 << 20] * 2
    for name, tensor in wholes.items():
        assert_same(sf.open(tmp_path / "second").read(name), tensor, name)


@pytest.mark.parametrize("background", [False, True])
def test_copies_wait_for_the_work_already_queued(tmp_path, background):
    def race(_rank):
        state = {"x": torch.zeros(1 << 20, device="cuda")}
        sf.async_save(state, tmp_path / "warm").result()  # pinning memory would itself wait for the device
        sf.save(state, tmp_path / "warm", overwrite=True)
        sf.load(state, tmp_path / "warm")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            state["x"].fill_(1)
            pending = (sf.async_save if background else sf.save)(state, tmp_path / "a")
            state["x"].fill_(2)
            if background:
                pending.result()
            torch.cuda._sleep(BUSY_CYCLES)
            state["x"].fill_(3)
            sf.load(state, tmp_path / "a")
            assert torch.all(state["x"] == 1)

    run_ranks(1, race)
    assert torch.all(sf.open(tmp_path / "a").read("x") == 1)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_optimizer_state_lands_on_the_device_that_its_kernel_needs(tmp_path, options):
    def resume(_rank):
        models = [network(seed).cuda() for seed in (0, 1)]
        saved, resumed = (
            {"model": m, "optimizer": torch.optim.AdamW(m.parameters(), **options)} for m in models
        )
        train(saved["model"], saved["optimizer"])
        sf.async_save(saved, tmp_path).result()
        sf.load(resumed, tmp_path)
        assert {state["step"].is_cuda for state in resumed["optimizer"].state.values()} == {bool(options)}
        assert_go_on_alike(resumed, saved)

    run_ranks(1, resume)


def test_the_generator_is_restored_even_before_cuda_has_started(tmp_path):
    def draw(_rank, saving):
        torch.manual_seed(0)
        if saving:
            torch.rand(5, device="cuda")
        (sf.save if saving else sf.load)({"rng": sf.RandomState()}, tmp_path)
        return torch.rand(5, device="cuda").tolist()

    assert run_ranks(1, draw, True) == run_ranks(1, draw, False)


def test_under_an_nccl_default_group(tmp_path, monkeypatch):
    ranks = min(GPUS, 2)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")

    def save_and_load(rank):
        dist.destroy_process_group()
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=rank, world_size=ranks)
        local = torch.arange(8.0).chunk(ranks)[rank].cuda()
        state = {"x": sf.Shard(local, sf.Mesh(dp=ranks).layout((8,), sf.Flat("dp"))), "rng": sf.RandomState()}
        pending = sf.async_save(state, tmp_path / "a")
        dist.all_reduce(local.neg_())
        pending.result()
        sf.load(state, tmp_path / "a", read_once=True)
        return local.tolist()

    assert [value for part in run_ranks(ranks, save_and_load) for value in part] == list(range(8))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"asynchronous": True},
        {"asynchronous": True, "overlap": True, "compress": True, "incremental": True},
    ],
    ids=str,
)
def test_fsdp2_with_dropout_resumes_as_an_unbroken_run(tmp_path, monkeypatch, options):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")

    def run(_rank, name, last_step):
        dist.destroy_process_group()
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", f"file://{tmp_path}/store-{name}-{last_step}", rank=0, world_size=1)
        torch.manual_seed(0)
        layers = [torch.nn.Linear(512, 2048), torch.nn.Dropout(), torch.nn.Linear(2048, 512)]
        model = torch.nn.Sequential(*layers).cuda()
        fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        state = {"model": model, "optimizer": optimizer, "rng": sf.RandomState()}
        with sf.CheckpointManager(tmp_path / name, **options) as manager:
            first_step = manager.restore_or_initialize(state) + 1
            for step in range(first_step, last_step + 1):
                model(torch.randn(8, 512, device="cuda")).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                manager.save(step, state)
        return first_step, [parameter.full_tensor().tolist() for parameter in model.parameters()]

    ((_, unbroken),) = run_ranks(1, run, "unbroken", 6)
    run_ranks(1, run, "broken", 3)
    assert run_ranks(1, run, "broken", 6) == [(4, unbroken)]


def test_a_load_casts_on_the_way_to_the_device(tmp_path):
    def load(_rank):
        whole = torch.randn(3001, 3000)
        sf.save({"x": whole}, tmp_path)
        state = {"x": torch.zeros(3001, 3000, dtype=torch.bfloat16, device="cuda")}
        sf.load(state, tmp_path, cast=True)
        assert_same(state["x"].cpu(), whole.bfloat16())

    run_ranks(1, load)
