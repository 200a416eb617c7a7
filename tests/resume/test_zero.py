"""Home-made optimizers described by `OptimizerState`, nanotron's by their looks, and unshardable state."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate

import shardfmt as sf
from tests.ranks import outcome, run_ranks
from tests.resume.small import assert_go_on_alike, compiled, network, train, trained_state
from tests.resume.test_optimizers import Signs
from tests.tensors import assert_same, random_tensor
from tests.threads import save_states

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


class LikeNanotron(nn.Parameter):
    is_sharded = is_tied = False

    def get_sharded_info(self):
        return self.info

    def get_tied_info(self):
        return self.info


def like_nanotron(rank, dp_group, seed):
    """Fused q and k at tp 2 x dp 2, with ZeRO-1 and masters."""
    tp, dp = rank % 2, rank // 2
    q, k = random_tensor((6, 3), seed=seed).split([4, 2])
    model = nn.Module()
    model.qk = LikeNanotron(torch.cat([q.chunk(2)[tp], k.chunk(2)[tp]]))
    rows = [(slice(0, 2), slice(2 * tp, 2 * tp + 2)), (slice(2, 3), slice(4 + tp, 5 + tp))]
    pairs = [SimpleNamespace(local_slices=(a, slice(None)), global_slices=(b, slice(None))) for a, b in rows]
    model.qk.is_sharded = True
    model.qk.info = SimpleNamespace(
        unsharded_shape=(6, 3), local_global_slices_pairs=pairs, global_ranks=(2 * dp, 2 * dp + 1)
    )
    master = model.qk.detach().flatten().tensor_split(2)[dp].clone()
    adam = optim.AdamW([master])
    if seed == 0:
        adam.state[master] = {"exp_avg": master.clone()}
    common = {"id_to_name": {id(master): "qk"}, "param_groups": adam.param_groups}
    zero = SimpleNamespace(
        optimizer=SimpleNamespace(optimizer=adam, gradient_accumulator=None, **common),
        param_name_to_dp_rank_offsets={"qk": {0: (0, 5), 1: (5, 9)}},
        zero_named_param_groups=[{"named_params": [("qk", model.qk)]}],
        dp_pg=dp_group,
        **common,
    )
    return {"model": model, "optimizer": zero}, master, adam


def test_parameters_and_optimizers_that_look_like_nanotrons(tmp_path):
    def save_and_load(rank):
        dp_group = [dist.new_group([tp, tp + 2]) for tp in range(2)][rank % 2]
        (saved, expected, _), (resumed, master, adam) = (like_nanotron(rank, dp_group, s) for s in (0, 1))
        sf.save(saved, tmp_path / "a")
        sf.load(resumed, tmp_path / "a")
        assert_same(master, expected)
        assert_same(adam.state[master]["exp_avg"], expected)

    run_ranks(4, save_and_load)
    for name in ("model/qk", "optimizer/state/qk/master", "optimizer/state/qk/exp_avg"):
        assert_same(sf.open(tmp_path / "a").read(name), random_tensor((6, 3)), name)
    with pytest.raises(sf.CheckpointError, match="tp=4"):  # the rule was inferred, and k has two rows
        sf.reshard(tmp_path / "a", tmp_path / "b", tp=4)


def test_a_tie_that_looks_like_nanotrons(tmp_path):
    def stage(name):
        model = nn.Module()
        model.register_parameter(name, weight := LikeNanotron(torch.ones(3)))
        weight.is_tied, weight.info = True, SimpleNamespace(root_module=model, name="embedding")
        return trained_state(model)

    save_states([stage("embedding"), stage("head")], tmp_path)
    checkpoint = sf.open(tmp_path)
    assert not [name for name in checkpoint.tensors if "head" in name and name not in checkpoint.aliases]
    assert_same(sf.open(tmp_path).read("model/head"), stage("head")["model"].head)


def split_state(kind, rank, steps, dim=0, name="weight"):
    torch.manual_seed(steps)
    layout = sf.Mesh(tp=2).layout((6, 4), sf.Split("tp", dim), rank=rank)
    model = nn.ParameterDict({name: sf.annotate(nn.Parameter(torch.rand(layout.shape) - rank), layout)})
    optimizer = kind(model.parameters())
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("kind", [optim.Adafactor, Signs])
def test_state_that_cannot_be_resharded_resumes_on_the_same_mesh_only(tmp_path, kind):
    def same_mesh(rank):
        saved, resumed = split_state(kind, rank, 2), split_state(kind, rank, 0)
        sf.save(saved, tmp_path / "split")
        sf.load(resumed, tmp_path / "split")
        assert_go_on_alike(resumed, saved)
        other_dim = outcome(sf.load, split_state(kind, rank, 0, dim=1), tmp_path / "split")
        return other_dim, outcome(sf.load, split_state(kind, rank, 0), tmp_path / "whole")

    model = nn.ParameterDict({"weight": torch.ones(6, 4)})
    state = {"model": model, "optimizer": kind(model.parameters())}
    train(model, state["optimizer"])
    sf.save(state, tmp_path / "whole")
    for error in (*run_ranks(2, same_mesh)[0], outcome(sf.load, state, tmp_path / "split")):
        assert isinstance(error, sf.MismatchError) and "Resume on the mesh that saved it" in str(error)
    sf.load({"model": model}, tmp_path / "split")


def test_such_state_does_not_move_to_another_stage(tmp_path):
    def swap_stages(rank):
        mesh, names = sf.Mesh(pp=2, tp=2), ["a", "b"][:: 1 if rank < 2 else -1]
        sf.save(split_state(optim.Adafactor, rank % 2, 1, name=names[0]), tmp_path, mesh=mesh)
        with pytest.raises(sf.MismatchError, match="only on the ranks that saved it"):
            sf.load(split_state(optim.Adafactor, rank % 2, 0, name=names[1]), tmp_path, mesh=mesh)

    run_ranks(4, swap_stages)


class Factored(optim.SGD):
    """Under FSDP2 its factors are DTensors: one sharded, and two still partial."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            for key, dim in (("rows", -1), ("columns", 0), ("total", None)):
                factor = weight.grad.sum(dim, keepdim=dim is not None)
                state[key] = state[key] + factor if key in state else factor
                weight.sub_(state[key].redistribute(placements=[Replicate()]), alpha=1e-3)


def test_factors_that_are_dtensors(tmp_path):
    def resume(_rank):
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        models = [fully_shard(network(seed), mesh=mesh) for seed in (0, 1)]
        saved, resumed = ({"model": m, "optimizer": Factored(m.parameters())} for m in models)
        train(saved["model"], saved["optimizer"])
        sf.save(saved, tmp_path)
        sf.load(resumed, tmp_path)
        assert_go_on_alike(resumed, saved)

    run_ranks(2, resume)
