"""Checkpoints that real DeepSpeed writes, against what its live engine holds."""

import pytest
import torch

import shardfmt as sf
from tests.interop.reassembly.checks import assert_exact, assert_reads, settings_by_parameter, weights_of
from tests.peers.deepspeed import trainer
from tests.peers.deepspeed.trainer import FP16, config, on_ranks
from tests.tensors import assert_same

WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 4}}
PLAIN = {
    "zero0": config(0),
    "zero0-fp32": config(0, {}),
    "zero1-fp32": config(1, {}),
    "zero1-fp32-accumulation": config(1, data_types={"grad_accum_dtype": "fp32"}),
    "zero2": config(2, scheduler=WARM_UP),
    "zero2-fp16": config(2, FP16),
    "zero2-shuffled": config(2, zero={"round_robin_gradients": True, "parameter_alignment": True}),
    "zero2-elastic": config(2, zero={"elastic_checkpoint": True}),
    "zero3-sub-groups": config(3, zero={"sub_group_size": 20}),
    "zero3-fp16": config(3, FP16),
    "zero3-offloaded": config(
        3, zero={"offload_optimizer": {"device": "cpu"}}, zero_force_ds_cpu_optimizer=False
    ),
    "zero3-fresh": config(3),
    "zero3-excluded": config(3),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    return root, on_ranks(3, trainer.save_plain, root, PLAIN)[0]


@pytest.mark.parametrize("case", [case for case in PLAIN if case != "zero0-fp32"])
def test_data_parallel(plain, case, tmp_path):
    root, states = plain
    expected = states[case]
    if "excluded" in case:
        expected = {name: tensor for name, tensor in expected.items() if "frozen" not in name}
    checkpoint = assert_exact(root / case, expected, tmp_path / "out", dp=2, zero=1)
    assert checkpoint.aliases == {"model/head.weight": "model/embed.weight"}
    assert checkpoint.values["epoch"] == 4
    assert any("exclude_frozen_parameters" in notice for notice in checkpoint.notices) == ("excluded" in case)
    if "fresh" not in case:
        steps = trainer.STEPS + (case == "zero0")  # that wrapper takes an empty step as it starts
        assert checkpoint.values["optimizer/state/gain/step"] == steps
        assert checkpoint.metadata.metas.last_train_step == trainer.STEPS
    if "elastic" not in case:
        decay = {name: group["weight_decay"] for name, group in settings_by_parameter(checkpoint).items()}
        assert (decay["up.weight"], decay["norm.bias"], decay["gain"]) == (0.2, 0.1, 0.0)


@pytest.mark.parametrize("case", ["zero0-fp32", "zero1-fp32"])
def test_loads_into_a_plain_model_and_optimizer(plain, case):
    root, states = plain
    model = trainer.Net()
    optimizer = trainer.adamw(model)
    sf.load({"model": model, "optimizer": optimizer}, root / case, only=["model", "optimizer"])
    for name, parameter in model.named_parameters():
        assert_same(parameter, states[case][f"model/{name}"], name)
        if parameter.requires_grad:
            state = optimizer.state[parameter]
            assert_same(state["exp_avg_sq"], states[case][f"optimizer/state/{name}/exp_avg_sq"], name)
            assert state["step"] == trainer.STEPS


@pytest.mark.parametrize("case", ["zero2", "zero3-sub-groups"])
def test_universal(plain, case, tmp_path):
    root, states = plain
    trainer.convert_to_universal(root / case)
    checkpoint = assert_exact(root / case / "latest_universal", states[case], tmp_path / "out", dp=2)
    assert checkpoint.path.endswith("_universal")
    assert checkpoint.values["optimizer/state/gain/step"] == trainer.STEPS
    assert settings_by_parameter(checkpoint) == settings_by_parameter(sf.open(root / case))


def joined(shards, shape):
    """The whole tensor from its shards, which lie side by side unless each is all of it."""
    dims = [dim for dim, size in enumerate(shape) if shards[0].shape[dim] != size]
    return torch.cat(shards, dims[0]) if dims else shards[0]


@pytest.mark.parametrize(
    ("ranks", "stage", "options"),
    [
        (2, 2, {"attention_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 3}),  # uneven
        (4, 3, {}),
    ],
)
def test_tensor_parallel(ranks, stage, options, tmp_path):
    results = on_ranks(ranks, trainer.save_autotp, tmp_path / "run", stage, 2, options)
    whole = results[0][1]
    expected = {f"model/{name}": tensor for name, tensor in whole.items()}
    for name in results[0][0].keys() - expected.keys():
        shards = [state[name] for state, _ in results[:2]]
        expected[name] = joined(shards, whole[name.split("/")[2]].shape)
    assert_exact(tmp_path / "run", expected, tmp_path / "out")
    assert_reads(trainer.convert_to_universal(tmp_path / "run"), expected)


def test_tensor_parallel_with_fused_parts(tmp_path):
    whole = on_ranks(2, trainer.save_fused, tmp_path / "run")[0]
    expected = {f"model/{name}": tensor for name, tensor in whole.items()}
    checkpoint = assert_exact(tmp_path / "run", expected, tmp_path / "out", only="model/", tp=3)
    assert checkpoint.tensors["model/layers.0.fused.weight"].rules == (sf.Split("tp", 0, (6, 4, 4)),)
    master = checkpoint.read("optimizer/state/layers.0.fused.weight/master")
    assert_same(master, whole["layers.0.fused.weight"].float())


@pytest.mark.parametrize("stage", [0, 1])
def test_pipeline(stage, tmp_path):
    first, _, last, _ = on_ranks(4, trainer.save_pipeline, tmp_path / "run", stage, 2)
    # Only the weight is tied, so the last stage's bias is a parameter of its own.
    last = {name.replace("tied_modules.ends.bias", "5.bias"): tensor for name, tensor in last.items()}
    checkpoint = assert_exact(tmp_path / "run", first | last, tmp_path / "out", pp=1, dp=3)
    assert checkpoint.metadata.mesh == {"pp": 2, "dp": 2, "tp": 1}
    assert settings_by_parameter(checkpoint)["5.bias"]["weight_decay"] == 0.1


@pytest.mark.parametrize(
    ("ranks", "sizes", "settings"),
    [(4, (2, 4), config(2, use_data_before_expert_parallelism=True)), (2, (2, 2), config(0))],
)
def test_experts(ranks, sizes, settings, tmp_path):
    states = on_ranks(ranks, trainer.save_experts, tmp_path / "run", sizes, settings)
    expected = {name: tensor for state in states for name, tensor in state.items()}
    assert len(weights_of(expected)) == 1 + 2 * (1 + 4 * 2)
    assert_exact(tmp_path / "run", expected, tmp_path / "out", dp=3)
