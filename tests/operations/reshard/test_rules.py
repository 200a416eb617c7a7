import pytest
import torch
from safetensors.torch import load_file, save_file

import shardfmt as sf
from shardfmt.format.data_header import piece_key
from shardfmt.interop.detect import open_source
from shardfmt.operations.reshard.rules import apply_plan
from tests.interop.hf_models import normal_weights, write_hf
from tests.tensors import assert_same

PLAN = """\
# fused q, k and v, with heads of 2
"*.qkv.weight" = { dim = 0, chunks = [8, 4, 4], unit = 2, repeat = [false, true, true] }
"*.out.weight" = { axis = "tp", dim = 1, balanced = true }
"embed.weight" = { dim = 0, pad_to = 2 }
"*norm*" = "replicate"
"""
SHAPES = {"embed.weight": (7, 3), "a.qkv.weight": (16, 3), "a.out.weight": (3, 6), "a.norm.weight": (3,)}


@pytest.fixture
def weights(tmp_path):
    weights = normal_weights(SHAPES)
    save_file(weights, tmp_path / "w.safetensors")
    return weights


def shards(path, name):
    """What each rank's file holds of a tensor, as the safetensors library reads it."""
    pieces = sorted(sf.open(path).tensors[name].pieces, key=lambda piece: piece.rank)
    return [load_file(path / piece.file)[piece_key(name, 0)] for piece in pieces]


def rules(path, plan=None):
    tensors = apply_plan(open_source(path), plan).catalogue.tensors
    return {name: tensor.hint and tensor.hint.rules for name, tensor in tensors.items()}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_a_config_splits_rows_and_columns(tmp_path, family):
    weights = write_hf(tmp_path / "m", model_type=family)
    sf.reshard(tmp_path / "m", tmp_path / "s", tp=2)
    for key, whole in weights.items():
        dim = int("o_proj" in key or "down_proj" in key)
        expected = [whole] if "norm" in key else whole.chunk(2, dim)
        for actual, part in zip(shards(tmp_path / "s", f"model/{key}"), expected, strict=True):
            assert_same(actual, part, key)


def test_kv_heads_repeat_and_no_head_is_cut(tmp_path):
    weights = write_hf(tmp_path / "m")
    sf.reshard(tmp_path / "m", tmp_path / "one")
    sf.reshard(tmp_path / "one", tmp_path / "four", tp=4)
    checkpoint, key = sf.open(tmp_path / "four"), "model.layers.1.self_attn.k_proj.bias"
    for rank in range(4):
        layout = sf.Mesh(tp=4).layout((8,), *checkpoint.tensors[f"model/{key}"].rules, rank=rank)
        assert_same(checkpoint.read(f"model/{key}", layout), weights[key].chunk(2)[rank // 2])
    for tp in (3, 8):
        with pytest.raises(sf.UsageError, match="would cut a head"):
            sf.reshard(tmp_path / "four", tmp_path / "cut", tp=tp)


@pytest.mark.parametrize("settings", [{"model_type": "gpt2"}, {"quantization_config": {"bits": 4}}])
def test_other_models_need_a_plan(tmp_path, settings):
    write_hf(tmp_path / "m", **settings)
    with pytest.raises(sf.UsageError, match="plan file"):
        sf.reshard(tmp_path / "m", tmp_path / "s", tp=2)


def test_a_config_that_contradicts_the_shapes_is_refused(tmp_path):
    write_hf(tmp_path / "m", num_key_value_heads=4)
    with pytest.raises(sf.MismatchError, match="4 heads of 4"):
        sf.reshard(tmp_path / "m", tmp_path / "s", tp=2)


def test_a_plan_overrides_a_config_for_good_and_may_name_an_alias(tmp_path):
    write_hf(tmp_path / "m")
    (tmp_path / "p.toml").write_text('"lm_head.weight" = "replicate"')
    sf.reshard(tmp_path / "m", tmp_path / "s", tp=2, plan=tmp_path / "p.toml")
    found = rules(tmp_path / "s")
    assert not found["model/model.embed_tokens.weight"]
    assert found["model/model.layers.0.mlp.up_proj.weight"] == (sf.Split("tp", 0),)


def test_a_plan_gives_every_option_of_a_split(tmp_path, weights):
    (tmp_path / "p.toml").write_text(PLAN)
    sf.reshard(tmp_path / "w.safetensors", tmp_path / "s", tp=2, plan=tmp_path / "p.toml")
    fused = weights["a.qkv.weight"].split([8, 4, 4])
    for rank, shard in enumerate(shards(tmp_path / "s", "model/a.qkv.weight")):
        assert_same(shard, torch.cat([part.chunk(2)[rank] for part in fused]))
    assert_same(shards(tmp_path / "s", "model/embed.weight")[1][:3], weights["embed.weight"][4:])
    sf.reshard(tmp_path / "s", tmp_path / "four", tp=4)
    assert [shard.shape[1] for shard in shards(tmp_path / "four", "model/a.out.weight")] == [2, 2, 1, 1]


def test_optimizer_state_follows_its_parameter(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    sf.save({"model": model, "optimizer": optimizer}, tmp_path / "c")
    (tmp_path / "p.toml").write_text('"*0.*" = [{ dim = 0 }, { axis = "ep", dim = -1 }]')
    report = sf.reshard(tmp_path / "c", tmp_path / "s", tp=2, mesh={"ep": 2}, plan=tmp_path / "p.toml")
    moment = optimizer.state[model[0].weight]["exp_avg"]
    expected = [part for rows in moment.chunk(2) for part in rows.chunk(2, 1)]
    for actual, part in zip(
        shards(tmp_path / "s", "optimizer/state/0.weight/exp_avg"), expected, strict=True
    ):
        assert_same(actual, part)
    assert any("no rule for model/1.weight," in notice for notice in report.notices)


@pytest.mark.parametrize(
    "data",
    [
        PLAN.encode("utf-8-sig"),
        PLAN.replace("\n", " \r\n\t").encode("utf-16"),
        PLAN.upper().encode(),
        PLAN.replace('"*', '" *').replace('"tp"', '" tp "').replace(" =", "\u00a0=").encode(),
        PLAN.replace('"embed.weight"', "\u201cmodel/embed.weight\u201d").replace("true", "True").encode(),
    ],
    ids=["bom", "utf16-crlf", "upper", "spaces", "quotes"],
)
def test_a_plan_may_be_typed_loosely(tmp_path, weights, monkeypatch, data):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "clean.toml").write_text(PLAN)
    (tmp_path / "my plan.toml").write_bytes(data)
    source = tmp_path / "w.safetensors"
    assert rules(source, "~/my plan.toml") == rules(source, tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no plan file"),
        ("# nothing", "is empty"),
        ("\n*.qkv.weight = { dim = 0 }", r"line 2.*\*\.qkv\.weight"),
        ("embed.weight = { dim = 0 }", "whole pattern in quotes"),
        ('"*" = { dim = 0 }\n"*" = { dim = 1 }', "each pattern once"),
        ('"*" = { dim = 0, DIM = 1 }', "given twice"),
        ('"*" = { dim = 0, chunk = [1] }', "did you mean chunks"),
        ('"*" = { unit = 1 }', "lacks dim"),
        ('"*" = { dim = true }', "whole number"),
        ('"*" = { dim = 0, balanced = "false" }', "true or false"),
        ('"*" = { dim = 0, chunks = 3 }', "list of sizes"),
        ('"*" = { dim = 0, unit = 0 }', "must be positive"),
        ('"*" = "column"', "write a rule"),
        ('"*.qvk.weight" = { dim = 0 }', r"matches no tensor \(did you mean \*\.qkv\.weight"),
        ('"qkv" = { dim = 0 }', "whole name"),
        ('"*" = { dim = 0 }\n"*norm*" = "replicate"', "move it up"),
        ('"*" = { dim = 1 }', r"a\.norm\.weight.*dimension"),
        ('"*qkv*" = { dim = 0, chunks = [8, 4] }', "do not add up to 16"),
    ],
)
def test_a_faulty_plan_is_refused_with_the_cause(tmp_path, weights, text, message):
    if text is not None:
        (tmp_path / "p.toml").write_text(text)
    with pytest.raises(sf.UsageError, match=message):
        sf.reshard(tmp_path / "w.safetensors", tmp_path / "s", tp=2, plan=tmp_path / "p.toml")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("other", ["ema", "copy"])
def test_moments_follow_the_model_and_not_a_twin_that_is_saved_before_it(tmp_path, other):
    twin, model = torch.nn.Linear(4, 6), torch.nn.Linear(4, 6)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    sf.save({other: twin, "model": model, "optimizer": optimizer}, tmp_path / "whole")
    (tmp_path / "plan").write_text('"model/weight" = { dim = 0 }')
    sf.reshard(tmp_path / "whole", tmp_path / "tp2", tp=2, plan=tmp_path / "plan")
    tensors = sf.open(tmp_path / "tp2").tensors
    split = {name for name, tensor in tensors.items() if len(tensor.pieces) == 2}
    assert split == {"model/weight", "optimizer/state/weight/exp_avg", "optimizer/state/weight/exp_avg_sq"}
