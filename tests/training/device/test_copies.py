"""The real device branches of saves and loads, on a stand-in whose copies run as late as they may."""

import itertools
import threading

import pytest
import torch

import shardfmt as sf
from shardfmt.storage.local import LocalStore
from shardfmt.training.device import ring, streams
from shardfmt.training.load import read
from shardfmt.training.save import driver
from tests.ranks import outcome, run_ranks
from tests.tensors import assert_same, random_tensor
from tests.training.device.stand_in import StandIn, Stream

SAVES = {
    "blocking": sf.save,
    "asynchronous": lambda *args, **options: sf.async_save(*args, **options).result(),
}
ON_CUDA = pytest.mark.parametrize("device", ["cuda"], indirect=True)

_marks = itertools.count(1000, 1000)  # new in every race, so that the content of a reused buffer cannot pass


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool], ids=str)
def test_every_form_of_tensor_is_exact(tmp_path, device, save, dtype):
    whole = random_tensor((61, 50), dtype)
    padded = sf.Mesh(tp=1).layout(whole.shape, sf.Split("tp", 1, pad_to=8))

    def state(source):
        return {
            "plain": device.put(source),
            "transposed": device.put(source).t(),
            "on host": source.clone().t(),
            "scalar": device.put(source[3, 4]),
            "empty": device.put(source[:0]),
            "padded": sf.Shard(device.put(torch.cat([source, source[:, :6]], 1)), padded),
        }

    SAVES[save](state(whole), tmp_path)
    expected = {
        "plain": whole,
        "transposed": whole.T,
        "on host": whole.T,
        "scalar": whole[3, 4],
        "padded": whole,
    }
    for name, tensor in expected.items():
        assert_same(sf.open(tmp_path).read(name), tensor, name)

    loaded = state(torch.ones_like(whole))
    sf.load(loaded, tmp_path)
    for name in ("plain", "transposed", "scalar"):
        assert_same(device.get(loaded[name]), expected[name], name)
    with_padding = device.get(loaded["padded"].tensor)
    assert_same(with_padding[:, :50], whole)
    assert not with_padding[:, 50:].contiguous().view(torch.uint8).any()


def survives_a_race(device, folder, save):
    """Whether a save and a load see the work that was queued before them, and none that comes after."""
    mark = next(_marks)
    expected = torch.arange(8000.0) + mark
    with device.use_stream(Stream(device)):
        tensor = device.put(torch.arange(8000.0))
        tensor.add_(mark)
        started = save({"x": tensor}, folder)
        device.get(tensor.fill_(-1))
        if isinstance(started, sf.PendingSave):
            started.result()
        saved = sf.open(folder).read("x")
        tensor.fill_(-2)
        sf.load({"x": tensor}, folder)
        return torch.equal(saved, expected) and torch.equal(device.get(tensor), expected)


@pytest.mark.parametrize("save", [sf.save, sf.async_save])
def test_copies_are_ordered_against_the_trainers_stream(tmp_path, device, save):
    assert survives_a_race(device, tmp_path, save)


def take_without_waiting(self):
    with self._lock:
        return self._returned.popleft() if self._returned else ring.HostBuffer(self._nbytes, self._pinned)


WAITS = {
    "a save follows the trainer": (driver, "follow_queued_work", lambda tensors: None),
    "a load follows the trainer": (read, "follow_queued_work", lambda tensors: None),
    "the host waits for a copy": (streams.QueuedCopies, "wait", lambda self: None),
    "a buffer is reused only when it is free": (ring.BufferRing, "take", take_without_waiting),
    "a load waits for its last copies": (ring.BufferRing, "__exit__", lambda *_: None),
}


@ON_CUDA
@pytest.mark.parametrize("save", [sf.save, sf.async_save])
@pytest.mark.parametrize("wait", WAITS)
def test_the_stand_in_notices_a_missing_wait(tmp_path, device, monkeypatch, save, wait):
    monkeypatch.setattr(*WAITS[wait])
    assert not survives_a_race(device, tmp_path, save)


@ON_CUDA
@pytest.mark.parametrize("save", SAVES)
def test_no_copy_of_a_dense_tensor_blocks(tmp_path, device, save):
    state = {"plain": device.put(torch.ones(64, 64)), "transposed": device.put(torch.ones(64, 64)).t()}
    SAVES[save](state, tmp_path)
    sf.load(state, tmp_path)
    assert device.counts["blocking copies"] == 0


@ON_CUDA
def test_a_load_has_as_many_requests_under_way_as_one_into_host_memory(tmp_path, device):
    eight_at_once = threading.Barrier(8, timeout=60)

    class Remote(LocalStore):
        remote = True

        def read_into(self, path, offset, buffers):
            if sum(map(len, buffers)) == ring.BUFFER_BYTES:
                eight_at_once.wait()
            return super().read_into(path, offset, buffers)

    wholes = {f"w{index}": torch.full((ring.BUFFER_BYTES // 4,), float(index)) for index in range(32)}
    sf.save(wholes, tmp_path)
    state = {name: device.put(torch.zeros_like(tensor)) for name, tensor in wholes.items()}
    sf.load(state, Remote(str(tmp_path)))
    assert all(torch.equal(device.get(state[name]), tensor) for name, tensor in wholes.items())


def test_a_cast_is_rounded_and_one_that_overflows_is_refused(tmp_path, device):
    values = torch.randn(3000)
    sf.save({"x": values, "large": torch.tensor([1.0, 1e6]), "count": torch.tensor([1 << 40])}, tmp_path)
    for place in (device.put, torch.clone):
        state = {"x": place(torch.zeros(3000, dtype=torch.float16))}
        sf.load(state, tmp_path, cast=True)
        assert_same(device.get(state["x"]), values.half())
        with pytest.raises(sf.UsageError, match=r"large holds the value 1e\+06, and float16 ends at 65504"):
            sf.load({"large": place(torch.zeros(2, dtype=torch.float16))}, tmp_path, cast=True)
        with pytest.raises(sf.UsageError, match=r"count holds the value .* int32 ends"):
            sf.load({"count": place(torch.zeros(1, dtype=torch.int32))}, tmp_path, cast=True)


def test_replicas_are_compared_with_a_few_waits_and_agree_with_those_on_the_host(tmp_path):
    def work(rank):
        device = StandIn(pytest.MonkeyPatch())
        wholes = {f"w{index}": torch.arange(300_000.0).view(600, 500) + index for index in range(20)}
        if rank == 0:
            state = {name: device.put(tensor) for name, tensor in wholes.items()}
            state["w0"] = device.put(wholes["w0"].T.contiguous()).t()
        else:
            state = wholes
        waits = {}
        for check in ("none", "sample"):
            device.counts.clear()
            sf.save(state, tmp_path / check, check_replicas=check)
            waits[check] = device.counts["waits"]
        state["w7"].add_(rank)
        return waits["sample"] - waits["none"], outcome(sf.save, state, tmp_path / "differs")

    waits, error = run_ranks(2, work)[0]
    assert waits == 1
    assert isinstance(error, sf.MismatchError) and "w7 differs" in str(error)


def test_a_load_that_ranks_share_reaches_the_device(tmp_path):
    whole = torch.randn(300, 40)
    sf.save({"x": whole}, tmp_path)

    def work(rank):
        ring.BUFFER_BYTES = 1024
        device = StandIn(pytest.MonkeyPatch())
        state = {"x": device.put(torch.zeros(300, 40))}
        sf.load(state, tmp_path, read_once=True)
        return torch.equal(device.get(state["x"]), whole)

    assert run_ranks(2, work) == [True, True]
