"""Each test runs in a process of its own, since one that has started CUDA cannot fork ranks."""

import shutil

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.training import transfer
from tests.ranks import run_ranks
from tests.resume.small import assert_go_on_alike, network, train
from tests.tensors import assert_same, random_tensor

# torch.cuda.is_available() would start the driver in this process, and break it for forked children.
GPUS = torch.cuda.device_count() if shutil.which("nvidia-smi") else 0
BUSY_CYCLES = 500_000_000  # some tenths of a second, far longer than it takes to start a copy

pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a CUDA device")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_tensors_go_through_pinned_buffers_that_are_reused(tmp_path, dtype):
    def save_and_load(_rank):
        whole = random_tensor((3001, 3000), dtype)  # several windows
        layout = sf.Mesh(tp=1).layout(whole.shape, sf.Split("tp", 0, pad_to=8))
        padded = torch.cat([whole, whole[:7]]).cuda()
        state = {"plain": whole.cuda(), "strided": whole.cuda().T, "padded": sf.Shard(padded, layout)}
        sf.save(state, tmp_path)
        for name, expected in (("plain", whole), ("strided", whole.T), ("padded", whole)):
            assert_same(sf.open(tmp_path).read(name), expected, name)
        addresses = []
        for _ in range(2):
            state["plain"].view(torch.uint8).zero_()
            state["strided"].T.view(torch.uint8).zero_()
            sf.load(state, tmp_path)
            buffers = [buffer for (_, pinned), spare in transfer._spare.items() if pinned for buffer in spare]
            assert buffers and all(buffer.is_pinned() for buffer in buffers)
            addresses.append({buffer.data_ptr() for buffer in buffers})
        assert addresses[0] == addresses[1]
        assert_same(state["plain"].cpu(), whole)
        assert_same(state["strided"].cpu(), whole.T)
        assert not padded[3001:].view(torch.uint8).any()

    run_ranks(1, save_and_load)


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
