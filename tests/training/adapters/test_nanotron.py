"""Parameters and optimizers that look like nanotron's."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor
from tests.threads import save_states
from tests.training.small import trained_state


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


def test_a_plain_parameter_that_was_given_nanotrons_methods(tmp_path):
    whole = torch.arange(8.0).view(4, 2)

    def save(rank):
        rows, everything = slice(2 * rank, 2 * rank + 2), slice(None)
        pair = SimpleNamespace(local_slices=(everything, everything), global_slices=(rows, everything))
        info = SimpleNamespace(unsharded_shape=(4, 2), local_global_slices_pairs=(pair,))
        weight = nn.Parameter(whole[rows].clone())
        weight.is_sharded, weight.get_sharded_info = True, lambda: info
        sf.save({"model": nn.ParameterDict({"w": weight})}, tmp_path)

    run_ranks(2, save)
    assert_same(sf.open(tmp_path).read("model/w"), whole)
