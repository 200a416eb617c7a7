"""torchao's float8 training weights, low-bit optimizers and quantized weights."""

import pytest
import torch
import torchao.optim
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao import float8, quantization

import shardfmt as sf
from tests.peers.state.differential import compare
from tests.ranks import outcome, run_ranks
from tests.tensors import assert_same
from tests.training.objects import AppState
from tests.training.small import train


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 16))


def train_step(state):
    state["model"].zero_grad()
    state["model"](torch.randn(16, 64)).square().mean().backward()
    state["optimizer"].step()


def with_float8(model):
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(model, config=config)


def test_float8_training(tmp_path):
    def build():
        return {
            "model": (model := with_float8(network())),
            "optimizer": torch.optim.AdamW(model.parameters()),
        }

    compare("torchao", "float8", build, train_step, tmp_path)


def test_float8_weights_under_fsdp2_are_stored_as_plain_ones(tmp_path):
    def work(_rank):
        torch.manual_seed(0)
        model = fully_shard(with_float8(network()), mesh=init_device_mesh("cpu", (2,)))
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
        sf.save({"model": model}, tmp_path)

    run_ranks(2, work)
    torch.manual_seed(0)
    expected, plain = network(), network()
    sf.load({"model": plain}, tmp_path)
    assert_same(plain[0].weight, expected[0].weight)


@pytest.mark.parametrize("name", ["Adam8bit", "AdamW8bit", "Adam4bit", "AdamW4bit", "AdamFp8", "AdamWFp8"])
def test_low_bit_optimizers(tmp_path, name):
    def build():
        return {"model": (model := network()), "optimizer": getattr(torchao.optim, name)(model.parameters())}

    compare("torchao", name, build, train_step, tmp_path)


def eight_bit(rows, seed, steps, mesh=None):
    torch.manual_seed(seed)
    model = nn.Linear(128, rows, bias=False)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    optimizer = torchao.optim.AdamW8bit(model.parameters())
    train(model, optimizer, steps)
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def trained_weight(state):
    train(state["model"], state["optimizer"], 2)
    weight = state["model"].weight
    return weight.full_tensor() if hasattr(weight, "full_tensor") else weight


def test_eight_bit_adam_is_resharded_at_the_edges_of_its_blocks(tmp_path):
    def work(_rank, size, source):
        mesh = init_device_mesh("cpu", (size,))
        for form in (dict, lambda state: {"app": AppState(**state)}):
            folder = "live" if form is dict else "recipe"
            sf.load(form(state := eight_bit(192, 1, 0, mesh)), tmp_path / source / folder)
            sf.save(form(state), tmp_path / str(size) / folder)
            assert_same(trained_weight(state), trained_weight(eight_bit(192, 0, 2, mesh)))

    sf.save(eight_bit(192, 0, 2), tmp_path / "1/live")
    sf.save({"app": AppState(**eight_bit(192, 0, 2))}, tmp_path / "1/recipe")
    run_ranks(2, work, 2, "1")
    run_ranks(3, work, 3, "2")
    sf.load(state := eight_bit(192, 1, 0), tmp_path / "3/live")
    assert_same(trained_weight(state), trained_weight(eight_bit(192, 0, 2)))


def test_uneven_eight_bit_shards_resume_on_their_own_mesh_only(tmp_path):
    """Of 67 rows, rank 0 has 34, which torchao quantizes, and rank 1 has 33, which it does not."""

    def work(_rank):
        mesh = init_device_mesh("cpu", (2,))
        saved, resumed = eight_bit(67, 0, 2, mesh), eight_bit(67, 1, 0, mesh)
        sf.async_save(saved, tmp_path).result()
        sf.load(resumed, tmp_path)
        assert_same(trained_weight(resumed), trained_weight(saved))

    run_ranks(2, work)
    assert "Resume on the mesh that saved it" in str(outcome(sf.load, eight_bit(67, 1, 0), tmp_path))


CONFIGS = {
    "int8 weights": quantization.Int8WeightOnlyConfig,
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "float8 weights": quantization.Float8WeightOnlyConfig,
    "intx weights": quantization.IntxWeightOnlyConfig,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_frozen_quantized_base(tmp_path, name):
    def build():
        model = network()
        quantization.quantize_(model[0].requires_grad_(False), CONFIGS[name]())
        return {"model": model, "optimizer": torch.optim.AdamW(model[2].parameters())}

    compare("torchao", name, build, train_step, tmp_path)
    sf.save(build(), tmp_path / "adapter", skip_frozen=True)
    assert sf.load(build(), tmp_path / "adapter").frozen == ["model/0.weight", "model/0.bias"]
