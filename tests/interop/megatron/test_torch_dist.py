import enum
import io
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardfmt as sf
from tests.interop.megatron.folders import GROUPS, state, write_torch_dist
from tests.interop.reassembly.checks import assert_exact, assert_reads, settings_by_parameter, weights_of
from tests.tensors import assert_same

SAMPLES = [
    "gpt-tp2-dp2-dp-reshardable",
    "gpt-tp2-dp2-fully-reshardable",
    "gpt-tp2-dp2-gather-scatter",
    "gpt-tp2-dp2-legacy",
    "moe-ep2-weights",
    "v0.12-gpt-tp2-dp2-model-space",
]
FC1 = "decoder.layers.1.mlp.linear_fc1.weight"


class Backend(enum.Enum):
    AUTO = 1


@pytest.mark.parametrize("case", SAMPLES)
def test_samples(samples, case, tmp_path):
    folder = samples / "megatron" / case
    expected = load_file(folder / "expected.safetensors")
    sizes = {"tp": 2 if "moe" in case else 1, "dp": 3, "zero": 1}
    checkpoint = assert_exact(folder / "checkpoint", expected, tmp_path / "out", **sizes)
    assert (checkpoint.format, checkpoint.values["args"]["vocab_size"]) == ("megatron", 30)
    assert checkpoint.metadata.metas == sf.TrainingMetadata(8, 2)
    assert not [notice for notice in checkpoint.notices if "not read" in notice]
    sf.export(folder / "checkpoint", tmp_path / "hf", format="hf")
    embedding = sf.open(tmp_path / "hf").read("model/model.embed_tokens.weight")
    assert_same(embedding, expected["model/embedding.word_embeddings.weight"][:30])


@pytest.mark.parametrize(
    ("form", "tp", "pp", "te", "tied"),
    [
        ("buckets", 1, 1, False, True),
        ("buckets", 2, 2, True, True),
        ("gathered", 2, 2, False, False),
        ("gathered", 1, 1, True, False),
        ("model_space", 2, 1, False, False),
        ("grid", 2, 1, False, True),
    ],
)
def test_each_form_of_optimizer(form, tp, pp, te, tied, tmp_path):
    expected = state(tied=tied)
    folder = write_torch_dist(tmp_path / "iter", expected, form, tp, pp, te)
    checkpoint = assert_exact(folder, expected, tmp_path / "out", tp=3 - tp, pp=2, dp=2, zero=1)
    settings = settings_by_parameter(checkpoint)
    assert (settings[FC1]["weight_decay"], settings["decoder.final_layernorm.weight"]["weight_decay"]) == (
        0.1,
        0,
    )
    assert checkpoint.values[f"optimizer/state/{FC1}/step"] == 2
    assert checkpoint.values["scheduler"] == {"num_steps": 16}
    assert len(checkpoint.values["rng_state"]) == tp * pp


def test_a_reshard_splits_swiglu_half_by_half_and_never_cuts_a_query_group(tmp_path):
    expected = state()
    folder = write_torch_dist(tmp_path / "iter", expected, None, tp=1)
    sf.reshard(folder, tmp_path / "out", tp=2)
    output = sf.open(tmp_path / "out")
    second = max(output.tensors[f"model/{FC1}"].pieces, key=lambda piece: piece.rank)
    whole = expected[f"model/{FC1}"]
    assert_same(output.read(f"model/{FC1}", second.layout), torch.cat([whole[5:10], whole[15:]]))
    with pytest.raises(sf.UsageError, match="would cut a head"):
        sf.reshard(folder, tmp_path / "other", tp=4)


def test_from_a_bucket(bucket, tmp_path):
    sf.copy(write_torch_dist(tmp_path / "iter", state(1), "buckets"), bucket)
    assert_reads(bucket, state(1))


def with_equal_weights(expected, word):
    for name in expected:
        if word in name and name.endswith(("weight", "master")):
            expected[name].fill_(1.0)
    return expected


@pytest.mark.parametrize("te", [False, True])
@pytest.mark.parametrize("form", ["buckets", "gathered"])
def test_norms_that_are_still_all_ones_are_told_apart_by_their_order(form, te, tmp_path):
    expected = with_equal_weights(state(4), "norm")
    assert_reads(write_torch_dist(tmp_path / "iter", expected, form, 2, 2, te, each=3), expected)


def assert_only_weights(folder, expected, reason):
    checkpoint = assert_reads(folder, weights_of(expected))
    assert any(reason in notice for notice in checkpoint.notices)
    model = torch.nn.ModuleDict({"output_layer": torch.nn.Linear(12, 16, bias=False, dtype=torch.bfloat16)})
    with pytest.raises(sf.CheckpointError, match=reason):
        sf.load(
            {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, folder, allow_unused=True
        )


def test_shards_that_cannot_be_told_apart_cost_the_optimizer(tmp_path):
    expected = with_equal_weights(state(), "linear_proj")
    assert_only_weights(write_torch_dist(tmp_path / "iter", expected, "buckets"), expected, "equal values")


@pytest.mark.parametrize(
    ("form", "reason"),
    [("buckets", "cannot be proved"), ("gathered", "cannot be proved"), ("grid", "is not its weight")],
)
def test_masters_that_are_not_the_weights_cost_the_optimizer(form, reason, tmp_path):
    expected = state()
    expected[f"optimizer/state/{FC1}/master"][-1, -1] += 1
    assert_only_weights(write_torch_dist(tmp_path / "iter", expected, form), expected, reason)


def test_an_unknown_form_of_optimizer_is_named(tmp_path):
    def extend(files):
        files.add_chunk("optimizer.novel.0", (2,), (0,), torch.ones(2))

    folder = write_torch_dist(tmp_path / "iter", state(), None, extend=extend)
    assert_only_weights(folder, state(), "optimizer.novel.0")


def test_groups_that_the_default_rule_does_not_give_keep_what_they_share(tmp_path):
    groups = [*GROUPS, {**GROUPS[0], "lr": 0.5}]
    checkpoint = sf.open(write_torch_dist(tmp_path / "iter", state(), "model_space", groups=groups))
    assert settings_by_parameter(checkpoint)[FC1] == {}
    assert checkpoint.values["megatron"]["optimizer"]["optimizer"]["param_groups"] == groups
    assert any("only the settings that all share" in notice for notice in checkpoint.notices)


def test_experts_in_thick_chunks_and_halves_that_lie_apart(tmp_path):
    experts, halves = torch.randn(2, 4, 3, 2), torch.randn(2, 3, 2)

    def extend(files):
        key = "decoder.layers.mlp.experts.experts.linear_fc2.weight"
        for start in (0, 2):
            files.add_chunk(key, experts.shape, (0, start, 0, 0), experts[:, start : start + 2])
        for half, ending in zip(halves, ("_w", "_v"), strict=True):
            files.add_chunk(
                f"decoder.layers.1.mlp.experts.experts.3.linear_fc1.weight{ending}", (3, 2), (0, 0), half
            )

    checkpoint = sf.open(write_torch_dist(tmp_path / "iter", state(), None, extend=extend))
    expert = "model/decoder.layers.1.mlp.experts.local_experts.3"
    assert_same(checkpoint.read(f"{expert}.linear_fc2.weight"), experts[1, 3])
    assert_same(checkpoint.read(f"{expert}.linear_fc1.weight"), halves.flatten(0, 1))


def test_an_argument_that_cannot_be_read_costs_only_itself(tmp_path):
    checkpoint = sf.open(write_torch_dist(tmp_path / "iter", state(), None, backend=Backend.AUTO))
    assert checkpoint.values["args"]["hidden_size"] == 12
    assert any(notice.startswith("args.backend is left behind") for notice in checkpoint.notices)


def test_the_common_state_may_lie_in_the_dcp_files_and_extra_state_is_kept(tmp_path):
    def extend(files):
        files.add_object("common_state/shard_0_1", {"iteration": 9, "tokens": 5})
        files.add_object("decoder.layers.mlp.linear_fc1._extra_state/shard_0_2", torch.arange(3))
        files.add_object("decoder.layers.mlp.linear_fc1._extra_state/shard_1_2", io.BytesIO(b"a pickle"))

    folder = write_torch_dist(tmp_path / "iter", state(), None, extend=extend)
    (folder / "common.pt").unlink()
    checkpoint = assert_reads(folder, weights_of(state()), only="model/")
    assert (checkpoint.metadata.metas.last_train_step, checkpoint.values["tokens"]) == (9, 5)
    assert checkpoint.metadata.tp == 2
    extra = checkpoint.read("extra_state/decoder.layers.mlp.linear_fc1._extra_state/shard_0_2")
    assert_same(extra, torch.arange(3))
    assert (
        checkpoint.values["extra_state/decoder.layers.mlp.linear_fc1._extra_state/shard_1_2"] == b"a pickle"
    )


def test_the_names_that_release_1_0_gave_stay_readable(tmp_path):
    expected = state()
    folder = write_torch_dist(tmp_path / "iter", expected, "gathered")
    key = "decoder.layers.mlp.linear_fc1.weight"
    stacked = torch.stack(
        [expected[f"model/decoder.layers.{layer}.mlp.linear_fc1.weight"] for layer in (0, 1)]
    )
    checkpoint = sf.open(folder)
    assert checkpoint.tensors[key].shape == stacked.shape
    assert_same(checkpoint.read(key), stacked)
    assert_same(checkpoint.read("rng_state%2Fshard_0.1_1.2/0/0/torch_rng_state"), torch.tensor([1]))
    (buffers,) = checkpoint.values["optimizer.distributed.dp_group_idx_0.param_state%2Fshard_0_1"]
    assert "exp_avg" in buffers[0][torch.bfloat16, torch.float32]
    loaded = {key: torch.zeros_like(stacked)}
    sf.load(loaded, folder)
    assert_same(loaded[key], stacked)


@pytest.mark.parametrize(
    ("text", "name"), [("2", "iter_0000002"), ("\ufeff2\r\n", "iter_0000002"), ("release", "release")]
)
def test_a_run_folder_stands_for_its_latest_iteration(text, name, tmp_path):
    write_torch_dist(tmp_path / name, state(), None)
    (tmp_path / "iter_0000009").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_bytes(text.encode())
    assert_reads(tmp_path, weights_of(state()))


@pytest.mark.parametrize("name", ["common.pt", "metadata.json"])
def test_without_a_small_file_the_tensors_are_read_but_the_folder_is_not_sound(name, tmp_path):
    folder = write_torch_dist(tmp_path / "iter", state(), "model_space")
    (folder / name).unlink()
    assert_reads(folder, state())
    with pytest.raises(sf.DamagedError, match=r"lacks|has no valid"):
        sf.verify(folder)
    with pytest.raises(sf.DamagedError, match=name):
        sf.reshard(folder, tmp_path / "out")


def test_a_missing_or_cut_data_file_is_refused(tmp_path):
    folder = write_torch_dist(tmp_path / "iter", state(), None)
    file = folder / "__0_0.distcp"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(sf.DamagedError, match="cut short"):
        sf.open(folder)
    (folder / ".metadata").unlink()
    with pytest.raises(sf.NotFoundError, match=r"no \.metadata"):
        sf.open(folder)


def test_zarr_is_refused_by_name(tmp_path):
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    torch.save({}, tmp_path / "common.pt")
    with pytest.raises(sf.UnsupportedError, match="'zarr'"):
        sf.open(tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["metadata.json", "common.pt"])
def test_plain_dcp_beside_a_file_of_the_same_name_is_still_dcp(name, tmp_path):
    dcp.save({"model": {"weight": torch.ones(2)}}, checkpoint_id=tmp_path, no_dist=True)
    torch.save({"note": 1}, tmp_path / name)
    assert assert_reads(tmp_path, {"model/weight": torch.ones(2)}).format == "dcp"
