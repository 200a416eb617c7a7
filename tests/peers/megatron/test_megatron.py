"""Checkpoints that real megatron-core writes, against plain AdamW on whole tensors."""

import pytest

import shardfmt as sf
from tests.interop.reassembly.checks import assert_exact, assert_reads, settings_by_parameter, weights_of
from tests.peers.megatron.trainer import DECAY, STEPS, Case, save_cases

EXTRAS = {"add_qkv_bias": True, "qk_layernorm": True}
EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 2}
MESHES = {
    "tp2-pp2": (
        {"tp": 2, "pp": 2},
        {
            "buckets-tied": Case("dp_reshardable", tied=True, bucket_size=500),
            "gathered": Case("dp_zero_gather_scatter", EXTRAS, bucket_size=500),
            "model-space": Case("fully_reshardable"),
            "not-distributed-singletons": Case("plain", singleton=True),
            "legacy-tied": Case("legacy", tied=True, legacy=True),
            "legacy-not-distributed": Case("plain", EXTRAS, legacy=True),
            "misplaced": Case("fully_reshardable", bucket_size=500),
        },
    ),
    "dp3": ({"dp": 3}, {"buckets": Case("dp_reshardable", {**EXTRAS, "add_bias_linear": True})}),
    "ep2": (
        {"dp": 2, "ep": 2},
        {
            "buckets": Case("dp_reshardable", EXPERTS),
            "model-space": Case("fully_reshardable", {**EXPERTS, "moe_layer_freq": [0, 1]}),
            "legacy": Case("legacy", EXPERTS, legacy=True),
        },
    ),
}
CASES = [(mesh, case) for mesh, (_, cases) in MESHES.items() for case in cases if case != "misplaced"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each mesh's folder and its cases' right tensors."""
    found = {}
    for mesh, (sizes, cases) in MESHES.items():
        root = tmp_path_factory.mktemp(mesh)
        found[mesh] = root, save_cases(root, cases, **sizes)
    return found


@pytest.mark.parametrize(("mesh", "case"), CASES)
def test_weights_and_optimizer_are_exact(saved, mesh, case, tmp_path):
    root, results = saved[mesh]
    expected, _ = results[case]
    sizes = {"tp": 1 if "tp2" in mesh else 2, "pp": 1, "dp": 2, "zero": 1}
    checkpoint = assert_exact(root / case, expected, tmp_path / "out", **sizes)
    assert checkpoint.metadata.metas == sf.TrainingMetadata(24, STEPS)
    assert checkpoint.values["args"]["hidden_size"] == 12
    settings = settings_by_parameter(checkpoint)
    for name, weight in weights_of(expected).items():
        parameter = name.removeprefix("model/")
        assert settings[parameter]["weight_decay"] == (DECAY if weight.ndim > 1 else 0.0)
        assert checkpoint.values[f"optimizer/state/{parameter}/step"] == STEPS


def test_state_that_megatron_itself_misplaces_is_refused(saved):
    root, results = saved["tp2-pp2"]
    checkpoint = assert_reads(root / "misplaced", weights_of(results["misplaced"][0]))
    with pytest.raises(sf.UsageError, match="rounded, is not its weight"):
        checkpoint.values["optimizer/param_groups"]
