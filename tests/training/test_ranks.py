"""Saves and loads on real gloo groups."""

import os
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfmt as sf
from shardfmt.distributed import meeting, messages
from shardfmt.engine.write import assign_tensors
from shardfmt.storage.local import LocalStore
from tests.ranks import DEAD, outcome, run_ranks
from tests.strategies import expected_shard
from tests.tensors import assert_same, random_tensor
from tests.threads import save_states

QKV = sf.Split("tp", 0, chunks=(24, 12, 12), unit=6, repeat=(False, True, True))
MODEL = {
    "qkv": ((48, 5), [QKV]),
    "moment": ((48, 5), [QKV, sf.Flat("dp", balanced=True)]),
    "column": ((5, 7), [sf.Split("tp", 1)]),
    "nested": ((7, 3), [sf.Split("tp", 0), sf.Split("dp", 0)]),
    "embedding": ((101, 2), [sf.Split("tp", 0, pad_to=1)]),
    "tiny": ((1,), [sf.Split("tp", 0), sf.Flat("dp")]),
    "norm": ((5,), []),
    "scalar": ((), []),
}
WHOLE = {name: random_tensor(shape, seed=seed) for seed, (name, (shape, _)) in enumerate(MODEL.items())}


def shards(mesh, rank):
    state = {}
    for name, (shape, rules) in MODEL.items():
        layout = mesh.layout(shape, *rules, rank=rank)
        if name in ("qkv", "moment") and mesh.sizes["tp"] == 4:  # one of four q heads, one of two kv heads
            q, k, v = WHOLE[name].split([24, 12, 12])
            tp = mesh.coordinates(rank)["tp"]
            local = torch.cat([q.chunk(4)[tp], k.chunk(2)[tp // 2], v.chunk(2)[tp // 2]]).view(layout.shape)
        else:
            local = expected_shard(WHOLE[name], mesh, rules, rank)
        state[name] = sf.Shard(local, layout)
    return state


def load_and_check(rank, path, mesh, **options):
    expected = shards(mesh, rank)
    state = {
        name: sf.Shard(torch.full_like(shard.tensor, 7), shard.layout) for name, shard in expected.items()
    }
    report = sf.load({"model": state}, path, **options)
    for name in MODEL:
        assert_same(state[name].tensor, expected[name].tensor, name)
    return report


def test_3_x_2_to_4_to_1(tmp_path):
    def save(rank):
        with mock.patch.multiple(dist, all_gather=None, all_reduce=None, broadcast=None, barrier=None):
            sf.save({"model": shards(sf.Mesh(dp=3, tp=2), rank)}, tmp_path / "a")

    def reload(rank):
        load_and_check(rank, tmp_path / "a", sf.Mesh(dp=1, tp=4))
        sf.save({"model": shards(sf.Mesh(dp=1, tp=4), rank)}, tmp_path / "b")

    run_ranks(6, save)
    run_ranks(4, reload)
    for folder, sizes in (("a", (3, 2)), ("b", (1, 4))):
        checkpoint = sf.open(tmp_path / folder)
        assert (checkpoint.metadata.dp, checkpoint.metadata.tp) == sizes
        sf.verify(tmp_path / folder)
        for name, whole in WHOLE.items():
            assert_same(checkpoint.read(f"model/{name}"), whole, name)


def test_ranks_may_hold_different_names(tmp_path):
    def work(rank):
        sf.save(
            {"experts": {rank: torch.full((2,), rank)}, "head": {"w": torch.ones(1)} if rank else {}},
            tmp_path,
        )
        state = {
            "experts": {2 - rank: torch.zeros(2, dtype=torch.int64)},
            "head": {} if rank else {"w": torch.zeros(1)},
        }
        sf.load(state, tmp_path)
        return state["experts"][2 - rank].tolist(), list(state["head"])

    assert run_ranks(3, work) == [([2, 2], ["w"]), ([1, 1], []), ([0, 0], [])]


def test_replicas_are_written_once_by_a_bounded_number_of_ranks(tmp_path):
    state = {"model": {f"w{i}": torch.full((100,), float(i)) for i in range(64)}}
    save_states([state] * 24, tmp_path)
    writers = [piece.rank for tensor in sf.open(tmp_path).tensors.values() for piece in tensor.pieces]
    assert sorted(writers) == sorted([*range(assign_tensors.MAX_WRITERS)] * 4)


def test_files_are_split_at_the_size_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(assign_tensors, "FILE_BYTES", 1000)
    state = {"capped": {f"w{i}": random_tensor((100,), seed=i) for i in range(5)}}
    sf.save(state, tmp_path)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 3
    for name, tensor in state["capped"].items():
        assert_same(sf.open(tmp_path).read(f"capped/{name}"), tensor)


class Broken:
    def state_dict(self):
        raise RuntimeError("no state today")

    def load_state_dict(self, state):
        raise RuntimeError("no state today")


def half(rank):
    return sf.Shard(torch.ones(2), sf.Mesh(tp=4).layout((8,), sf.Split("tp", 0), rank=rank))


def kv_heads(rank):
    rule = sf.Split("tp", 0, chunks=(3, 1), unit=1, repeat=(False, True))
    return sf.Shard(torch.tensor([1.0, rank == 2]), sf.Mesh(tp=3).layout((4,), rule))


BAD_STATES = [
    (half, sf.MismatchError, r"x: no rank holds the elements [6:8]"),
    (
        lambda rank: torch.ones(2 + (rank == 1)),
        sf.MismatchError,
        "shape is (2,) on ranks 0, 2, but (3,) on rank 1",
    ),
    (
        lambda rank: torch.ones(2, dtype=torch.half if rank else None),
        sf.MismatchError,
        "float16 on ranks 1, 2",
    ),
    (lambda rank: torch.full((2,), rank // 2), sf.MismatchError, "x differs between rank 0 and rank 2"),
    (kv_heads, sf.MismatchError, "x differs between rank 0 and rank 2"),
    (
        lambda rank: {"seed": rank // 2},
        sf.MismatchError,
        "x differs between ranks 0, 1 and rank 2; wrap it in PerRank",
    ),
    (lambda rank: torch.ones(1) if rank else 1, sf.MismatchError, "x is a different kind of thing"),
    (lambda rank: object() if rank == 1 else 1, sf.UsageError, "rank 1: x cannot be stored"),
    (lambda rank: Broken() if rank == 0 else 1, sf.CheckpointError, "rank 0: RuntimeError: no state today"),
    (lambda rank: Broken() if rank == 2 else 1, sf.CheckpointError, "rank 2: RuntimeError: no state today"),
]


def test_a_bad_state_raises_on_every_rank_commits_nothing_and_spoils_no_later_save(tmp_path):
    def work(rank):
        errors = [
            outcome(sf.save, {"w": torch.ones(9), "x": make(rank)}, tmp_path / "bad")
            for make, *_ in BAD_STATES
        ]
        sf.save({"x": 1}, tmp_path / "good")
        return [
            *errors,
            outcome(sf.save, {"x": 2}, tmp_path / "good"),
            outcome(sf.save, {}, tmp_path / f"step-{rank // 2}"),
        ]

    expected = [
        *(case[1:] for case in BAD_STATES),
        (sf.ExistsError, "good"),
        (sf.MismatchError, "but rank 2 to"),
    ]
    for errors in run_ranks(3, work):
        for error, (kind, message) in zip(errors, expected, strict=True):
            assert isinstance(error, kind) and message in str(error), error
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["manifest.json"]


def test_large_replicas_are_sampled_unless_told_otherwise(tmp_path):
    def work(rank):
        one_off, all_off = torch.zeros(1 << 22), torch.full((1 << 22,), float(rank))
        one_off[1024] = rank  # just past the first sample; a drawn one is unlikely to start there
        small = torch.zeros(1 << 18)
        small[1024] = rank
        cases = [(all_off, "sample"), (one_off, "all"), (all_off, "none"), (small, "none")]
        return [
            type(outcome(sf.save, {"w": w}, tmp_path / str(i), check_replicas=how))
            for i, (w, how) in enumerate(cases)
        ]

    assert run_ranks(2, work) == [[sf.MismatchError, sf.MismatchError, sf.SaveReport, sf.MismatchError]] * 2


def test_buffers_that_differ_take_the_lowest_ranks(tmp_path):
    def work(rank):
        norm = nn.BatchNorm1d(2)
        norm.running_mean += rank + 1
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sf.save({"model": norm}, tmp_path)
        return [str(warning.message) for warning in caught]

    for (message,) in run_ranks(3, work):
        assert message.endswith("are saved: model/running_mean")
    assert sf.open(tmp_path).read("model/running_mean").tolist() == [1, 1]


def test_buffers_that_are_tied_on_one_rank_and_differ_on_another_are_refused(tmp_path):
    apart, tied = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    tied.running_var = tied.running_mean
    with pytest.raises(sf.MismatchError, match=r"running_mean is tied .* differ on rank 0"):
        save_states([{"model": apart}, {"model": tied}], tmp_path)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_calls_is_named_and_the_next_save_works(tmp_path, absent):
    def work(rank):
        error = None if rank == absent else outcome(sf.save, {"x": 1}, tmp_path / "a", timeout=1)
        dist.barrier()
        sf.save({"x": 2}, tmp_path / "b")
        return error

    for rank, error in enumerate(run_ranks(3, work)):
        assert rank == absent or (isinstance(error, sf.RankError) and f"rank {absent}: no sign" in str(error))
    assert not (tmp_path / "a").exists() and sf.open(tmp_path / "b").values["x"] == 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_writing_is_named(tmp_path, victim):
    def work(rank):
        sf.save({"x": 1}, tmp_path)
        if rank == victim:
            LocalStore.write = lambda *_: os._exit(1)
        return outcome(sf.save, {"x": 2, f"w{rank}": torch.ones(1)}, tmp_path, overwrite=True, timeout=2)

    for rank, error in enumerate(run_ranks(3, work, may_die=True)):
        assert error == DEAD if rank == victim else f"rank {victim}: no sign" in str(error)
    assert sf.open(tmp_path).values["x"] == 1


def test_the_timeout_counts_time_without_progress(tmp_path):
    def work(rank):
        state = {"slow": {str(i): torch.ones(1) for i in range(20)}} if rank == 1 else {}
        sf.save(state, tmp_path, timeout=2, progress=lambda _: time.sleep(0.2 * (rank == 1)))

    run_ranks(3, work)
    assert len(sf.open(tmp_path).tensors) == 20


def test_failures_of_a_load_raise_on_every_rank(tmp_path):
    sf.save({"a": {"w": torch.ones(2)}, "b": {"w": torch.ones(2)}, "c": 1}, tmp_path)
    next(tmp_path.rglob("*-b.safetensors")).unlink()

    def work(rank):
        untouched = torch.zeros(2 + rank)
        mismatch = outcome(sf.load, {"a": {"w": untouched}}, tmp_path)
        assert not untouched.any()
        broken = Broken()
        broken.state_dict = dict
        damage = outcome(sf.load, {"ab"[rank]: {"w": torch.zeros(2)}}, tmp_path)
        return (
            mismatch,
            damage,
            outcome(sf.load, {"c": broken if rank else 0}, tmp_path),
            outcome(sf.load, {}, tmp_path / "no"),
        )

    for mismatch, damage, refused, absent in run_ranks(2, work):
        assert isinstance(mismatch, sf.MismatchError) and "wanted as (3,)" in str(mismatch)
        assert isinstance(damage, sf.DamagedError) and "-b.safetensors" in str(damage)
        assert isinstance(refused, sf.CheckpointError) and "rank 1: RuntimeError" in str(refused)
        assert isinstance(absent, sf.NotFoundError)


def test_subgroups_and_one_process_alone(tmp_path):
    def work(rank):
        group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
        layout = sf.Mesh.from_ranks(["tp"], [rank % 2, rank % 2 + 2]).layout((2,), sf.Split("tp", 0))
        sf.save({"w": sf.Shard(torch.tensor([rank]), layout)}, tmp_path / f"group{rank % 2}", group=group)
        if rank == 3:
            sf.save({"rank": rank}, tmp_path / "alone", group="self")

    run_ranks(4, work)
    assert [sf.open(tmp_path / f"group{i}").read("w").tolist() for i in range(2)] == [[0, 2], [1, 3]]
    assert sf.open(tmp_path / "alone").values["rank"] == 3


def test_a_repeated_save_exchanges_no_names_and_follows_changes(tmp_path):
    def work(rank):
        state, sent = {"model": shards(sf.Mesh(dp=1, tp=2), rank)}, []
        with mock.patch.object(
            meeting, "compress", lambda data: sent.append(data.decode()) or messages.compress(data)
        ):
            named = []
            for step in range(3):
                if step == 2 and rank == 1:
                    state["more"] = torch.ones(1)
                sent.clear()
                sf.save({**state, "step": step}, tmp_path / str(step))
                named.append("model/qkv" in "".join(sent))
        return named

    assert run_ranks(2, work) == [[False, False, False], [True, False, True]]
    for step in range(3):
        checkpoint = sf.open(tmp_path / str(step))
        assert (checkpoint.values["step"], "more" in checkpoint.tensors) == (step, step == 2)
        assert_same(checkpoint.read("model/qkv"), WHOLE["qkv"])


def test_messages_larger_than_the_stores_limit_go_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(meeting, "PART_BYTES", 50)
    save_states([{"model": shards(sf.Mesh(dp=1, tp=2), rank)} for rank in range(2)], tmp_path)
    assert_same(sf.open(tmp_path).read("model/qkv"), WHOLE["qkv"])


def test_ranks_that_do_not_share_the_folder(tmp_path):
    mesh = sf.Mesh(dp=2, tp=2)

    def work(rank):
        def on_this_node(store, path=""):
            return os.path.join(store._root, path).rstrip("/").replace("/mount", f"/node{rank // 2}")

        state = {"model": shards(mesh, rank), "rank": sf.PerRank(rank)}
        with mock.patch.multiple(
            LocalStore,
            **{name: relocated(name, on_this_node) for name in ("write", "publish", "list", "size")},
        ):
            error = outcome(sf.save, state, tmp_path / "mount/refused", timeout=4)
        own = tmp_path / f"node{rank // 2}/step"
        sf.save(state, own, node_local=True)
        load_and_check(rank, own, mesh)
        state = {"rank": sf.PerRank(None)}
        sf.load(state, own, mesh=mesh)
        return error, state["rank"].value

    def relocated(name, where):
        method = getattr(LocalStore, name)
        return lambda store, *args, **kwargs: method(LocalStore(where(store)), *args, **kwargs)

    for rank, (error, value) in enumerate(run_ranks(4, work)):
        assert value == rank and "node_local=True" in str(error)
    assert not list(tmp_path.glob("*/refused/manifest.json"))
    assert_same(sf.open(tmp_path / "node1/step").read("model/qkv"), WHOLE["qkv"])
    with pytest.raises(sf.MismatchError, match="one node's part"):
        sf.open(tmp_path / "node1/step").read("model/moment")


@pytest.mark.parametrize("sizes", [{"dp": 4, "tp": 1}, {"dp": 1, "tp": 4}, {"dp": 2, "tp": 2}])
def test_read_once(tmp_path, sizes):
    wholes = {
        f"w{i}": random_tensor((1500, 1024), torch.bfloat16 if i else torch.float32, i) for i in range(4)
    }
    sf.save({"model": wholes}, tmp_path)
    stored, mesh = sum(whole.nbytes for whole in wholes.values()), sf.Mesh(**sizes)

    def work(rank):
        read = []
        for read_once, strided in ((False, False), (True, False), (True, True)):
            state = {}
            for i, (name, whole) in enumerate(wholes.items()):
                layout = mesh.layout(whole.shape, sf.Split("tp", i % 2))
                local = torch.zeros(layout.shape[::-1] if strided else layout.shape, dtype=whole.dtype)
                state[name] = sf.Shard(local.T if strided else local, layout)
            read.append(sf.load({"model": state}, tmp_path, read_once=read_once).bytes_read)
            for i, (name, whole) in enumerate(wholes.items()):
                assert_same(state[name].tensor, whole.chunk(sizes["tp"], i % 2)[rank % sizes["tp"]])
        return read

    each, *shared = map(sum, zip(*run_ranks(4, work), strict=True))
    assert each > 2 * stored and max(shared) < 1.2 * stored


@pytest.mark.parametrize("fault", ["flip", "disk"])
def test_a_failure_during_a_shared_read_raises_on_every_rank(tmp_path, fault):
    sf.save({"w": random_tensor((1 << 22,))}, tmp_path)
    (file,) = tmp_path.rglob("*.safetensors")
    if fault == "flip":
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)

    def work(rank):
        original = LocalStore.read_into

        def failing(store, path, offset, buffers):
            if rank == 1 and len(buffers[0]) > 1 << 20:
                raise sf.StorageError("the disk is gone")
            return original(store, path, offset, buffers)

        with mock.patch.object(LocalStore, "read_into", failing if fault == "disk" else original):
            return outcome(sf.load, {"w": torch.empty(1 << 22)}, tmp_path, read_once=True)

    for error in run_ranks(3, work):
        assert isinstance(error, sf.DamagedError) == (fault == "flip")
        assert (file.name if fault == "flip" else "the disk is gone") in str(error)
