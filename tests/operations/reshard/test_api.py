import pytest
import torch

import shardfmt as sf
from shardfmt.engine.read.source import Source
from tests.ranks import run_ranks
from tests.strategies import expected_shard
from tests.tensors import assert_same, random_tensor
from tests.threads import save_states

QKV = sf.Split("tp", 0, chunks=(16, 8, 8), unit=2)
NAMES = ["embed.weight", *(f"layers.{i}.qkv" for i in (0, 1, 2, 10)), "norm.weight", "head.weight"]
WHOLE = {name: random_tensor((32, 3), seed=seed) for seed, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path, mesh, states = tmp_path_factory.mktemp("source"), sf.Mesh(dp=2, tp=2), []
    for rank in range(4):
        shards = {
            name: sf.Shard(expected_shard(whole, mesh, [QKV], rank), mesh.layout((32, 3), QKV, rank=rank))
            for name, whole in WHOLE.items()
        }
        moments = {
            name: {"exp_avg": sf.Shard(-s.tensor, s.layout), "step": torch.ones(())}
            for name, s in shards.items()
        }
        optimizer = {"state": moments, "param_groups": sf.PerGroup([({"lr": 0.1}, NAMES)])}
        tied = {**shards, "tied": shards["embed.weight"]}
        states.append(
            {"model": tied, "optimizer": optimizer, "own": sf.PerRank(rank), "log": list(range(30_000))}
        )
    save_states(states, path, metadata={"run": "x"}, attachments={"notes.txt": b"hello"})
    return path


def assert_divided(path, name, whole, mesh, rules):
    checkpoint = sf.open(path)
    pieces = checkpoint.tensors[name].pieces
    assert len(pieces) == len({mesh.layout(whole.shape, *rules, rank=rank) for rank in range(mesh.size)})
    for piece in pieces:
        assert_same(checkpoint.read(name, piece.layout), expected_shard(whole, mesh, rules, piece.rank))


def test_all_else_comes_along(source, tmp_path):
    sf.reshard(source, tmp_path, tp=4)
    assert_divided(tmp_path, "model/layers.1.qkv", WHOLE["layers.1.qkv"], sf.Mesh(dp=2, tp=4), [QKV])
    checkpoint = sf.open(tmp_path)
    assert checkpoint.values["own"] == {(0, 0): 0, (0, 1): 1, (1, 0): 2, (1, 1): 3}
    assert (checkpoint.aliases, checkpoint.attachments["notes.txt"]) == (
        {"model/tied": "model/embed.weight"},
        b"hello",
    )
    assert checkpoint.metadata.custom_metas == {"run": "x"} and checkpoint.values["log"][-1] == 29_999
    assert sf.diff(source, tmp_path).equal


def test_zero_flattens_optimizer_tensors_alone_and_undoes_it(source, tmp_path):
    moment, whole, mesh = "optimizer/state/layers.0.qkv/exp_avg", WHOLE["layers.0.qkv"], sf.Mesh(dp=5, tp=2)
    sf.reshard(source, tmp_path / "1", dp=5, zero=1)
    sf.reshard(tmp_path / "1", tmp_path / "0", zero=0)
    assert_divided(tmp_path / "1", moment, -whole, mesh, [QKV, sf.Flat("dp", balanced=True)])
    assert_divided(tmp_path / "1", "model/layers.0.qkv", whole, mesh, [QKV])
    assert_divided(tmp_path / "0", moment, -whole, mesh, [QKV])


def test_stages_go_by_layer_number_and_are_kept(source, tmp_path):
    sf.reshard(source, tmp_path / "a", pp=2, dp=1)
    sf.reshard(tmp_path / "a", tmp_path / "b", tp=1)
    for folder, tp in (("a", 2), ("b", 1)):
        tensors = sf.open(tmp_path / folder).tensors
        for pattern in ("model/{}", "optimizer/state/{}/exp_avg"):
            stages = [{piece.rank // tp for piece in tensors[pattern.format(name)].pieces} for name in NAMES]
            assert stages == [{0}, {0}, {0}, {1}, {1}, {1}, {1}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 8}, "cannot be divided: tp=8 would cut a head"),
        ({"tp": 3}, "cut a head"),
        ({"pp": 5}, "hold 4 layer numbers"),
        ({"mesh": {"ep": 2}}, "no tensor has a rule for the axis 'ep'"),
        ({"tp": 2, "mesh": {"tp": 4}}, "two sizes"),
        ({"tp": 0}, "positive"),
        ({"zero": 2}, "0 or 1"),
        ({"max_memory": "1kB"}, "at least 1 MiB"),
        ({"max_memory": "lots"}, "not a size"),
    ],
)
def test_refusals_give_the_reason_and_write_nothing(source, tmp_path, options, message):
    with pytest.raises(sf.UsageError, match=message):
        sf.reshard(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_rule_that_cannot_be_known_is_refused(tmp_path):
    def state(rank):
        pair = sf.SlicesPair((slice(None),), (slice(rank, None, 2),))
        ruled = sf.Mesh(tp=2).layout((4,), sf.Split("tp", 0), rank=rank)
        return {
            "odd": sf.Shard(torch.ones(2), sf.Layout((4,), (2,), [pair])),
            "w": sf.Shard(torch.ones(2), ruled),
        }

    save_states([state(0), state(1)], tmp_path / "a")
    with pytest.raises(sf.UsageError, match=r"odd: .* cannot be known"):
        sf.reshard(tmp_path / "a", tmp_path / "b", tp=4)


def test_the_source_is_never_the_destination(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    for destination in (source, tmp_path / "link"):
        with pytest.raises(sf.UsageError, match="holds the source"):
            sf.reshard(source, destination, tp=1, overwrite=True)


def test_a_tensor_larger_than_the_budget_is_read_in_windows(tmp_path, monkeypatch):
    whole, rule = random_tensor((1000, 2048)), sf.Split("tp", 1)
    sf.save({"w": sf.Shard(whole, sf.Mesh(tp=1).layout(whole.shape, rule))}, tmp_path / "a")
    sizes, borrowed = [], Source.borrowed
    with monkeypatch.context() as patch:
        patch.setattr(Source, "borrowed", lambda self, nbytes: sizes.append(nbytes) or borrowed(self, nbytes))
        sf.reshard(tmp_path / "a", tmp_path / "b", tp=2, max_memory="1 MiB")
    assert max(sizes) == 256 << 10
    assert_divided(tmp_path / "b", "w", whole, sf.Mesh(tp=2), [rule])


def test_ranks_divide_the_work(source, tmp_path):
    def work(rank):
        seen = []
        group = torch.distributed.group.WORLD
        sf.reshard(source, tmp_path, tp=4, group=group, progress=seen.append)
        return seen[-1].total_bytes, sf.verify(tmp_path, group=group)

    (first, report), (second, same) = run_ranks(2, work)
    assert first and second and report == same and report.bytes_read > first + second
    assert sf.diff(source, tmp_path).equal


def test_notices_tell_when_zero_divides_nothing(tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    sf.save({"model": model, "optimizer": optimizer}, tmp_path / "a")
    assert "divides nothing" in sf.reshard(tmp_path / "a", tmp_path / "b", zero=1).notices[0]
    assert sf.reshard(tmp_path / "a", tmp_path / "c", zero=1, dp=2).notices == []
