import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor
from tests.threads import save_states
from tests.training.small import (
    assert_go_on_alike,
    assert_same_weights,
    compiled,
    network,
    train,
    trained_state,
)


def test_wrappers_in_any_order_leave_no_trace_in_names(tmp_path):
    orders = list(itertools.permutations([compiled, DistributedDataParallel, checkpoint_wrapper]))

    def wrapped(order, seed, steps):
        model = nn.ModuleDict({"module": network(seed)})  # a child that only looks like DDP's
        model["module"][0] = checkpoint_wrapper(compiled(model["module"][0]))
        for wrap in order:
            model = wrap(model)
        return trained_state(model, steps)

    def each_order(_rank):
        for index, order in enumerate(orders):
            sf.save(wrapped(order, 0, 2), tmp_path / str(index))
            bare = trained_state(nn.ModuleDict({"module": network(1)}), 0)
            for resumed in (bare, wrapped(orders[index - 1], 1, 0)):
                sf.load(resumed, tmp_path / str(index))
                assert_go_on_alike(resumed, trained_state(network()))

    run_ranks(1, each_order)


def test_batch_norm_under_ddp_takes_the_lowest_ranks_buffers(tmp_path):
    def save(rank):
        model = DistributedDataParallel(nn.BatchNorm1d(3))
        model(torch.rand(4, 3) + rank)
        with warnings.catch_warnings(record=True, action="always") as caught:
            sf.save({"model": model}, tmp_path)
        return model.module, " ".join(str(warning.message) for warning in caught)

    (first, warned), (second, _) = run_ranks(2, save)
    assert "running_mean" in warned and not torch.equal(first.running_mean, second.running_mean)
    sf.load({"model": (resumed := nn.BatchNorm1d(3))}, tmp_path)
    assert_same_weights(resumed, first)
    assert sf.open(tmp_path).metadata.dp == 2


def test_weights_that_ddp_over_tp_hides_are_refused_and_the_remedy_works(tmp_path):
    def whole():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.LayerNorm(4))

    def save(rank):
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))

        def split():
            return parallelize_module(whole(), mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})

        under_ddp = DistributedDataParallel(split(), device_mesh=mesh["dp"])
        under_ddp(torch.ones(2, 4))
        assert "module.0.weight" not in under_ddp.state_dict()
        with pytest.raises(sf.UsageError, match=r"module\.0\.weight into a plain attribute.*fully_shard"):
            sf.save({"model": under_ddp}, tmp_path)
        sf.save({"model": fully_shard(split(), mesh=mesh["dp"])}, tmp_path)

    run_ranks(2, save)
    for name, weight in whole().state_dict().items():
        assert torch.equal(sf.open(tmp_path).read(f"model/{name}"), weight)


@pytest.mark.parametrize("name", ["model/0.weight", "optimizer/state/0.weight/exp_avg"])
def test_false_replicas_are_named_and_nothing_is_committed(tmp_path, name):
    states = [trained_state(network()) for _ in range(2)]
    weight = states[1]["model"][0].weight
    (weight.data if name.startswith("model") else states[1]["optimizer"].state[weight]["exp_avg"])[3, 3] += 1
    with pytest.raises(sf.MismatchError, match=f"{name}.*rank"):
        save_states(states, tmp_path)
    assert not (tmp_path / "manifest.json").exists()


class Remembering(nn.Linear):
    def __init__(self, memory):
        super().__init__(2, 2, bias=False)
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


MEMORIES = [None, {}, torch.zeros(0), torch.arange(3.0), {"scale": torch.tensor([2.0]), "steps": [1, 2]}]


@pytest.mark.parametrize("before", MEMORIES[:4], ids=str)
@pytest.mark.parametrize("saved", MEMORIES, ids=str)
def test_extra_state_comes_back_whatever_it_is_now(tmp_path, saved, before):
    sf.save({"model": nn.Sequential(Remembering(saved))}, tmp_path)
    layer = Remembering(before.clone() + 1 if torch.is_tensor(before) else before)
    sf.load({"model": nn.Sequential(compiled(layer))}, tmp_path)
    torch.testing.assert_close(layer.memory, saved, rtol=0, atol=0)


def test_a_modules_own_load_hooks_run_after_its_weights_are_in(tmp_path):
    sf.save({"model": network()}, tmp_path)
    model = network(1)
    model[0].register_load_state_dict_post_hook(lambda layer, _: setattr(layer, "cache", layer.weight * 2))
    sf.load({"model": model}, tmp_path)
    assert_same(model[0].cache, network()[0].weight * 2)


def test_buffers_are_saved_unless_they_are_not_persistent(tmp_path):
    def build(value):
        model = nn.Module()
        model.register_buffer("count", torch.tensor(value))
        model.register_buffer("table", torch.tensor(value), persistent=False)
        return model

    sf.save({"model": build(1)}, tmp_path)
    sf.load({"model": (model := build(2))}, tmp_path)
    assert (model.count, model.table) == (1, 2)


def layers(indices, seed=0):
    weights = {index: random_tensor((3,), torch.int8, seed + index) / 7 for index in indices}
    return nn.ModuleDict({str(i): nn.ParameterDict({"weight": weight}) for i, weight in weights.items()})


def test_virtual_stages_load_in_another_arrangement(tmp_path):
    def arranged(stages, seed, steps):
        modules = nn.ModuleList(layers(stage, seed) for stage in stages)
        return modules, {**trained_state(modules, steps), "model": sf.Stages(modules)}

    def rearrange(rank):
        sf.save(arranged([[rank], [rank + 2]], 0, 2)[1], tmp_path)
        stages = [[[0, 1], [2]], [[3]]][rank]
        (modules, resumed), (others, expected) = arranged(stages, 9, 0), arranged(stages, 0, 2)
        sf.load(resumed, tmp_path)
        assert_go_on_alike({**resumed, "model": modules}, {**expected, "model": others})

    run_ranks(2, rearrange)
    with pytest.raises(sf.UsageError, match=r"two modules.*model/0\.weight"):
        sf.load({"model": sf.Stages([layers([0]), layers([0])])}, tmp_path)
    with pytest.raises(sf.MismatchError, match=r"no place for model/3\.weight"):
        sf.load({"model": layers(range(3))}, tmp_path)


def test_experts_by_name_and_stacked(tmp_path):
    def experts(ep, rank, seed, steps):
        model = nn.ModuleDict({"router": layers([9], seed), "experts": layers(range(6)[rank::ep], seed)})
        layout = sf.Mesh(ep=ep).layout((6, 2), sf.Split("ep", 0), rank=rank)
        stacked = (torch.arange(12.0) + seed).view(6, 2).chunk(ep)[rank].clone()
        model.stacked = sf.annotate(nn.Parameter(stacked), layout)
        return trained_state(model, steps)

    def resume(rank):
        sf.load(resumed := experts(2, rank, 50, 0), tmp_path)
        assert_go_on_alike(resumed, experts(2, rank, 0, 2))

    save_states([experts(3, rank, 0, 2) for rank in range(3)], tmp_path)
    run_ranks(2, resume)


TIES = {  # the names that each rank holds, and how
    "one tensor": [["embedding", "head"]],
    "one tensor, head first": [["head", "embedding"]],
    "annotated stages": [["embedding"], ["head"]],
    "bare stages": [["embedding"], ["head"]],
    "annotated, on one rank": [["embedding", "head"]],
}


def tied_state(tie, rank, start, steps):
    model, weight = nn.Module(), nn.Parameter(torch.arange(4.0) + start)
    for name in TIES[tie][rank]:
        own = weight if tie.startswith("one") else nn.Parameter(weight.detach().clone())
        model.register_parameter(name, sf.annotate(own, tied_to="embedding") if "annotated" in tie else own)
    return trained_state(model, steps)


@pytest.mark.parametrize("wanted", TIES)
def test_tied_weights_and_their_state_resolve_however_they_were_saved(tmp_path, wanted):
    for tie, ranks in TIES.items():
        save_states([tied_state(tie, rank, 0, 2) for rank in range(len(ranks))], tmp_path / tie)
        checkpoint = sf.open(tmp_path / tie)
        weights = {name for name in checkpoint.tensors if name.startswith("model/")} - set(checkpoint.aliases)
        assert len(weights) == (2 if tie == "bare stages" else 1)

    def resume(rank):
        for tie in TIES:
            sf.load(resumed := tied_state(wanted, rank, 9, 0), tmp_path / tie)
            assert_go_on_alike(resumed, tied_state(wanted, rank, 0, 2))

    run_ranks(len(TIES[wanted]), resume)


def test_ties_that_do_not_hold_are_refused(tmp_path):
    with pytest.raises(sf.MismatchError, match="model/embedding"):
        save_states([tied_state("annotated stages", rank, rank, 0) for rank in range(2)], tmp_path / "a")
    drifted = tied_state("annotated, on one rank", 0, 0, 0)
    drifted["model"].head.data += 1
    with pytest.raises(sf.MismatchError, match="model/embedding"):
        sf.save(drifted, tmp_path / "a")
    save_states([tied_state("bare stages", rank, rank, 0) for rank in range(2)], tmp_path / "b")
    with pytest.raises(sf.MismatchError, match="in the state, but saved with other values"):
        sf.load(tied_state("one tensor", 0, 0, 0), tmp_path / "b")


def with_adapter(seed):
    model = network().requires_grad_(False)
    torch.manual_seed(seed)
    model[0].lora = nn.Linear(5, 2)
    return trained_state(model, 0)


def test_an_adapter_is_saved_alone_and_loads_over_its_base(tmp_path):
    saved, resumed = with_adapter(1), with_adapter(2)
    train(saved["model"], saved["optimizer"])
    sf.save(saved, tmp_path, skip_frozen=True)
    assert all("lora" in name for name in sf.open(tmp_path).tensors)
    report = sf.load(resumed, tmp_path)
    assert report.frozen == [f"model/{name}" for name in network().state_dict()] and not report.missing
    assert_go_on_alike(resumed, saved)
    resumed["model"][2].lora = nn.Linear(7, 2)
    with pytest.raises(sf.MismatchError, match=r"lacks model/2\.lora"):
        sf.load({"model": resumed["model"]}, tmp_path)


def test_a_model_on_the_meta_device_is_refused_with_the_remedy(tmp_path):
    sf.save({"model": network(), "list": [torch.ones(2)]}, tmp_path)
    model = network().to("meta")
    for state in ({"model": model}, {"list": [torch.ones(2, device="meta")]}):
        with pytest.raises(sf.UsageError, match=r"meta device.*to_empty"):
            sf.load(state, tmp_path)
    assert sf.load({"model": model.to_empty(device="cpu")}, tmp_path).skipped == ["list"]
    assert_same_weights(model, network())
