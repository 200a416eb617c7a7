import random
from collections import deque

import numpy
import pytest
import torch

import shardfmt as sf
from tests.ranks import run_ranks
from tests.training.small import assert_same_weights, network


def seeded(seed, over=None):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    return {
        "model": network(),
        "rng": sf.RandomState(over),
        "torch": sf.PerRank(torch.Generator().manual_seed(seed), over),
        "numpy": sf.PerRank(numpy.random.default_rng(seed), over),
        "python": sf.PerRank(random.Random(seed), over),
        "position": sf.PerRank(sf.DataPosition(seed, 2 * seed, 3 * seed, {"web": seed / 8}), over),
        "offset": sf.PerRank(seed, over),
    }


def draw(state):
    """Normal draws come in pairs, so each of these leaves one cached."""
    return (
        (random.gauss(), numpy.random.randn(), torch.randn(1).item()),
        torch.rand(1, generator=state["torch"].value).item(),
        (state["numpy"].value.random(), state["python"].value.gauss()),
        (state["position"].value, state["offset"].value),
    )


def save_streams(rank, folder):
    streams = {}
    for name, mesh, over, seed in [
        ("dp4", sf.Mesh(dp=4), None, rank),
        ("no mesh", None, None, rank),
        ("over dp", sf.Mesh(dp=2, tp=2), "dp", rank // 2),
    ]:
        state = seeded(seed, over)
        torch.manual_seed(seed)
        draw(state)
        sf.save(state, folder / name, mesh=mesh)
        streams[name] = draw(state)
    return streams


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    return folder, run_ranks(4, save_streams, folder)


def test_each_rank_resumes_its_own_stream(saved):
    folder, streams = saved

    def resume(rank):
        for name in ("dp4", "no mesh"):
            for mesh in (None, sf.Mesh(dp=4)):
                assert not sf.load(state := seeded(99), folder / name, mesh=mesh).kept
                assert draw(state) == streams[rank][name]
        sf.load(state := seeded(99, "dp"), folder / "over dp", mesh=sf.Mesh(tp=2, dp=2))
        assert draw(state) == streams[2 * (rank % 2)]["over dp"]  # by its place, not its rank
        with pytest.raises(sf.MismatchError, match=r"\(dp=4\), but wanted on \(dp=2, tp=2\)"):
            sf.load(seeded(99), folder / "dp4", mesh=sf.Mesh(dp=2, tp=2))

    assert len({stream["dp4"][0] for stream in streams}) == 4
    run_ranks(4, resume)


def test_on_a_smaller_mesh_the_caller_chooses(saved):
    folder, streams = saved

    def resume(rank):
        path, mesh = folder / "dp4", sf.Mesh(dp=2)
        with pytest.raises(sf.MismatchError, match=r'rng: .*dp=4.*dp=2.*"keep".*"all"'):
            sf.load(seeded(99), path, mesh=mesh)
        sf.load({"model": (model := network(1))}, path)
        assert_same_weights(model, network())
        for choice in ("keep", "all"):
            report = sf.load(state := seeded(99), path, mesh=mesh, on_mesh_change=choice)
            assert report.kept == list(state)[1:]
            assert draw(state) == draw(seeded(99))
            assert state["offset"].saved == ({(dp,): dp for dp in range(4)} if choice == "all" else None)
        assert [state["position"].saved[dp,]["consumed_samples"] for dp in range(4)] == [0, 3, 6, 9]
        sf.load(state := seeded(99, "dp"), folder / "over dp", mesh=mesh)  # only tp has changed
        assert draw(state) == streams[2 * rank]["over dp"]

    run_ranks(2, resume)


def test_state_that_varies_more_than_declared_is_refused(tmp_path):
    def save(rank):
        with pytest.raises(sf.MismatchError, match=r"rng differs.*only over \(dp=1\)"):
            torch.manual_seed(rank)
            sf.save({"rng": sf.RandomState("dp")}, tmp_path, mesh=sf.Mesh(dp=1, tp=2))
        with pytest.raises(sf.MismatchError, match="wrap it in PerRank"):
            sf.save({"position": sf.DataPosition(iteration=rank)}, tmp_path)
        with pytest.raises(sf.CheckpointError, match="pass mesh="):
            sf.save({"offset": sf.PerRank(rank, "dp")}, tmp_path)

    run_ranks(2, save)


def test_dicts_lists_and_tensors_are_restored_in_place(tmp_path):
    things = {"dict": {"a": torch.ones(2), "b": torch.zeros(2)}, "list": [1, 2], "tensor": torch.ones(2, 3).T}
    sf.save({key: sf.PerRank(thing) for key, thing in things.items()}, tmp_path)
    now = {"dict": dict.fromkeys("abc", torch.full((2,), 5.0)), "list": [], "tensor": torch.zeros(2, 3).T}
    sf.load({key: sf.PerRank(thing) for key, thing in now.items()}, tmp_path)
    torch.testing.assert_close(now, things, rtol=0, atol=0)


def test_a_loader_that_draws_as_it_loads_does_not_disturb_the_generators(tmp_path):
    class Loader(sf.DataPosition):
        def load_state_dict(self, state):
            torch.rand(1)

    state = {"rng": sf.RandomState(), "loader": sf.PerRank(Loader())}
    sf.save(state, tmp_path)
    expected = torch.rand(1)
    sf.load(state, tmp_path)
    assert torch.rand(1) == expected


def test_an_object_whose_whole_state_is_per_rank(tmp_path):
    class Reader:
        position = 0

        def state_dict(self):
            return sf.PerRank(self.position)

        def load_state_dict(self, state):
            self.position = state.value

    saved, fresh = Reader(), Reader()
    saved.position = 7
    sf.save({"reader": saved}, tmp_path)
    sf.load({"reader": fresh}, tmp_path)
    assert fresh.position == 7


def test_mutable_per_rank_values_are_restored_in_place(tmp_path):
    def build(seed):
        order = numpy.arange(4) * seed
        return [order, deque([seed], 3), {seed}, bytearray([seed]), numpy.random.RandomState(seed)]

    saved, fresh = build(1), build(2)
    sf.save({"own": list(map(sf.PerRank, saved))}, tmp_path)
    sf.load({"own": list(map(sf.PerRank, fresh))}, tmp_path)
    assert (fresh[0].tolist(), *fresh[1:4], fresh[4].rand()) == ([0, 1, 2, 3], *saved[1:4], saved[4].rand())


@pytest.mark.parametrize(
    "wrapper",
    [sf.RandomState(), *map(sf.PerRank, [torch.Generator(), random.Random(), numpy.random.default_rng()])],
)
@pytest.mark.parametrize("saved", [3, {"python": (3, numpy.zeros(2), None)}, torch.ones(2).byte(), ()])
def test_a_generator_refuses_what_is_no_state_of_it_before_anything_changes(tmp_path, wrapper, saved):
    sf.save({"step": 1, "rng": sf.PerRank(saved)}, tmp_path)
    state = {"step": 0, "rng": wrapper}
    with pytest.raises(sf.MismatchError, match="rng: "):
        sf.load(state, tmp_path)
    assert state["step"] == 0
