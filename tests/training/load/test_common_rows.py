"""A vocabulary that has grown or shrunk."""

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same
from tests.training.small import train, trained_state


def tied_model(rows, seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embedding": nn.Embedding(rows, 3), "head": nn.Linear(3, rows)})
    model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("rows", [4, 9])
def test_common_rows_are_loaded_and_new_ones_are_kept(tmp_path, rows, steps):
    saved, resumed = trained_state(tied_model(6, 0)), trained_state(tied_model(rows, 1), steps)
    before = [weight.detach().clone() for weight in resumed["model"].parameters()]
    sf.save(saved, tmp_path)
    with pytest.raises(sf.MismatchError, match="common_rows="):
        sf.load(resumed, tmp_path)
    report = sf.load(resumed, tmp_path, common_rows="model/head*")
    assert {"model/embedding.weight", "optimizer/state/head.bias/exp_avg"} <= set(report.resized)
    for old, new, start in zip(
        saved["model"].parameters(), resumed["model"].parameters(), before, strict=True
    ):
        assert_same(new, torch.cat([old[:rows], start[6:]]))
        moment = saved["optimizer"].state[old]["exp_avg_sq"]
        assert_same(
            resumed["optimizer"].state[new]["exp_avg_sq"], torch.cat([moment[:rows], 0 * start[6:].abs()])
        )
    train(resumed["model"], resumed["optimizer"])


def test_other_dimensions_and_other_names_must_still_fit(tmp_path):
    sf.save({"wide": torch.ones(2, 3), "other": torch.ones(2)}, tmp_path)
    with pytest.raises(sf.MismatchError, match=r"wide: saved with.*\n.*other: saved with"):
        sf.load({"wide": torch.ones(2, 4), "other": torch.ones(3)}, tmp_path, common_rows="wide")


def test_padded_shards_with_flat_masters(tmp_path):
    old, start = torch.arange(10.0).view(5, 2), -torch.arange(1.0, 15).view(7, 2)
    weight = nn.Parameter(old.clone())
    masters = {"w": old + 0.5}
    optimizer = sf.OptimizerState(torch.optim.SGD(masters.values(), momentum=0.9), masters, masters=True)
    optimizer.optimizer.state[masters["w"]] = {"momentum_buffer": old + 100}
    sf.save({"model": nn.ParameterDict({"w": weight}), "optimizer": optimizer}, tmp_path)

    def resume(rank):
        mesh, split = sf.Mesh(dp=2, tp=2), sf.Split("tp", 0, pad_to=1)

        def shard(whole):
            return torch.cat([whole, torch.zeros(1, 2)]).chunk(2)[rank % 2].clone()

        model = nn.ParameterDict({"w": sf.annotate(nn.Parameter(shard(start)), mesh.layout((7, 2), split))})
        master = sf.Shard(torch.zeros(4), mesh.layout((7, 2), split, sf.Flat("dp")))
        sgd = torch.optim.SGD([master.tensor], momentum=0.9)
        state = {"model": model, "optimizer": sf.OptimizerState(sgd, {"w": master}, masters=True)}
        sf.load(state, tmp_path, common_rows="model/w")
        assert_same(model["w"], shard(torch.cat([old, start[5:]])))
        for actual, whole in (
            (master.tensor, torch.cat([old + 0.5, start[5:]])),
            (sgd.state[master.tensor]["momentum_buffer"], torch.cat([old + 100, torch.zeros(2, 2)])),
        ):
            assert_same(actual, shard(whole).flatten().chunk(2)[rank // 2])

    run_ranks(4, resume)
