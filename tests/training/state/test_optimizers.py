"""Home-made optimizers, described by `OptimizerState`."""

import pytest
import torch
from torch import nn, optim

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor
from tests.threads import save_states
from tests.training.small import compiled, network, trained_state

SHAPES = {"matrix": (7, 5), "few": (3,), "also_few": (3,), "scalar": ()}


KEYS = ("master", "exp_avg", "exp_avg_sq")


def whole(name, key):
    return random_tensor(SHAPES[name], seed=10 * list(SHAPES).index(name) + KEYS.index(key))


def zero_state(dp, rank, stepped):
    """Most ranks hold nothing of the small parameters, and leave them out or share one empty tensor."""
    model = nn.ParameterDict(
        {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in SHAPES.items()}
    )
    shards, state, nothing = {}, {}, torch.empty(0)
    for name, shape in SHAPES.items():
        parts = {key: whole(name, key).flatten().tensor_split(dp)[rank].clone() for key in KEYS}
        master = parts.pop("master")
        if len(master) or rank % 2:
            layout = sf.Mesh(dp=dp).layout(shape, sf.Flat("dp", balanced=True), rank=rank)
            shards[name] = sf.Shard(master if stepped else master.zero_(), layout)
            state[master] = {
                "step": torch.tensor(4.0),
                **(parts if len(master) else dict.fromkeys(parts, nothing)),
            }
    optimizer = optim.AdamW([shard.tensor for shard in shards.values()])
    optimizer.state.update(state if stepped else {})
    return {"model": model, "optimizer": sf.OptimizerState(optimizer, shards, masters=True)}


def test_zero1_from_dp_12_to_5(tmp_path):
    save_states([zero_state(12, rank, True) for rank in range(12)], tmp_path)

    def resume(rank):
        state = zero_state(5, rank, False)
        sf.load(state, tmp_path)
        for name, shard in state["optimizer"].parameters.items():
            found = {"master": shard.tensor, **state["optimizer"].optimizer.state[shard.tensor]}
            assert found["step"] == 4
            for key in KEYS:
                assert_same(found[key], whole(name, key).flatten().tensor_split(5)[rank], f"{name} {key}")

    run_ranks(5, resume)


def with_copies(model, dtype=torch.float32, **options):
    copies = {name: weight.detach().to(dtype, copy=True) for name, weight in model.named_parameters()}
    return {"model": model, "optimizer": sf.OptimizerState(optim.AdamW(copies.values()), copies, **options)}


@pytest.mark.parametrize("only", [None, "model"])
@pytest.mark.parametrize("masters", [True, False])
def test_no_stale_copy_is_left_to_overwrite_a_loaded_weight(tmp_path, masters, only):
    saved, resumed = trained_state(network()), with_copies(network(1), masters=masters)
    sf.save(saved, tmp_path)
    report = sf.load(resumed, tmp_path, only=only)
    assert ("optimizer/state/0.weight/master" in report.defaults) == masters
    for name, weight in saved["model"].named_parameters():
        assert_same(resumed["optimizer"].parameters[name], weight, name)


def test_masters_that_lie_beside_the_optimizer(tmp_path):
    def build(seed):
        state = trained_state(network(seed).bfloat16(), 0)
        weights = dict(state["model"].named_parameters())
        masters = {name: weight.detach().float() + 1e-4 for name, weight in weights.items()}
        return {**state, "optimizer": sf.OptimizerState(state["optimizer"], weights, masters=masters)}

    sf.save(build(0), tmp_path)
    sf.load(resumed := build(1), tmp_path)
    torch.testing.assert_close(resumed["optimizer"].masters, build(0)["optimizer"].masters, rtol=0, atol=0)


def test_bf16_moments_go_under_fp32_masters_only_by_a_cast(tmp_path):
    sf.save(trained_state(network().bfloat16()), tmp_path)
    resumed = with_copies(network(1).bfloat16(), masters=True)
    with pytest.raises(sf.MismatchError, match=r"exp_avg: saved as bfloat16.*cast=True"):
        sf.load(resumed, tmp_path)
    sf.load(resumed, tmp_path, cast=True)
    assert {state["exp_avg"].dtype for state in resumed["optimizer"].optimizer.state.values()} == {
        torch.float32
    }


def test_names_may_carry_the_prefixes_of_wrappers(tmp_path):
    sf.save(with_copies(compiled(network()), masters=True), tmp_path)
    assert_same(sf.open(tmp_path).read("optimizer/state/0.weight/master"), network()[0].weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: setattr(d, "masters", False), "higher precision.*masters=True"),
        (lambda d: setattr(d, "masters", {"0.wieght": torch.ones(7, 5)}), "masters for 0.wieght"),
        (lambda d: d.parameters.update(oops=d.parameters.pop("0.bias")), "oops names no parameter"),
        (lambda d: d.parameters.pop("0.bias"), "in group 0 has no name"),
        (lambda d: d.parameters.update({"0.weight": torch.ones(35)}), "give it as a Shard"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, change, message):
    state = with_copies(network(), torch.float64, masters=True)
    change(state["optimizer"])
    with pytest.raises(sf.UsageError, match=message):
        sf.save(state, tmp_path)
