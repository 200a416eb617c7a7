"""Checkpoints that real nanotron wrote."""

import itertools
import json
import shutil

import pytest
from safetensors.torch import load_file

import shardfmt as sf
from tests.interop.nanotron.folders import assert_holds, assert_same_folder

ONE_STATE = ["llama-tp1", "llama-tp2", "llama-tp2-dp2-zero1", "llama-tp2-numpy2", "llama-tp2-pp2"]
CASES = [*ONE_STATE, "no-masters-tp2", "qwen2-moe-tp2", "v1.2-tp2", "v1.3-tp2"]


class Case:
    def __init__(self, samples, name):
        folder = samples / "nanotron" / name
        self.path, self.expected = folder / "checkpoint", load_file(folder / "expected.safetensors")
        facts = json.loads((folder / "case.json").read_text())
        self.version, self.kv_heads = facts["checkpoint_version"], facts["model"]["num_key_value_heads"]
        self.sizes = {key: facts[key] for key in ("tp", "pp", "dp", "zero")}


@pytest.fixture(params=CASES)
def case(request, samples):
    return Case(samples, request.param)


def test_every_tensor_is_exact(case):
    checkpoint = sf.open(case.path)
    assert_holds(checkpoint, case.expected)
    steps = {name for name in checkpoint.tensors if name.endswith("/step")}
    assert checkpoint.tensors.keys() - steps - checkpoint.aliases.keys() == case.expected.keys()
    assert {checkpoint.read(name).item() for name in steps} == {3}
    metadata = checkpoint.metadata
    assert (str(metadata.version), metadata.metas.last_train_step) == (case.version, 3)
    assert metadata.mesh == {axis: case.sizes[axis] for axis in ("pp", "dp", "tp")}
    assert not sf.verify(case.path).checksums


@pytest.mark.parametrize("format", ["shardfmt", "nanotron"])
def test_each_tp_that_the_heads_allow(case, format, tmp_path):
    for tp in (1, 2, 3, 4, 8):
        if case.kv_heads % tp:
            with pytest.raises(sf.UsageError, match="cut a head" if tp != 3 else f"tp={tp}"):
                sf.reshard(case.path, tmp_path / str(tp), tp=tp, format=format)
            assert not (tmp_path / str(tp)).exists()
            continue
        report = sf.reshard(case.path, tmp_path / str(tp), tp=tp, format=format)
        assert any("random/ is left behind" in notice for notice in report.notices)
        checkpoint = sf.open(tmp_path / str(tp))
        assert (checkpoint.format, checkpoint.metadata.tp) == (format, tp)
        assert_holds(checkpoint, case.expected)
        sf.verify(tmp_path / str(tp))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(ONE_STATE, 2)))
def test_each_llama_reshards_to_each_other(samples, source, target, tmp_path):
    wanted = Case(samples, target)
    sf.reshard(Case(samples, source).path, tmp_path / "out", **wanted.sizes)
    assert_same_folder(tmp_path / "out", wanted.path)


def test_a_round_trip_through_shardfmt_loses_nothing(case, tmp_path):
    sf.reshard(case.path, tmp_path / "ours", tp=1, pp=1, dp=3, zero=1, format="shardfmt")
    sf.reshard(tmp_path / "ours", tmp_path / "back", format="nanotron", **case.sizes)
    expected = shutil.copytree(case.path, tmp_path / "expected", copy_function=shutil.copyfile)
    for path in list(expected.rglob("model_model_*")):  # the faulty names are never written
        path.parent.chmod(0o755)
        path.rename(path.with_name(path.name.replace("model_model_weight.safetensors", "model_weight")))
    assert_same_folder(tmp_path / "back", expected)


def test_the_order_of_parameters_is_known_without_an_optimizer(case, tmp_path):
    ignore = shutil.ignore_patterns("optimizer")
    bare = sf.open(shutil.copytree(case.path, tmp_path / "bare", ignore=ignore))
    whole = sf.open(case.path)
    assert list(bare.tensors) == [name for name in whole.tensors if name.startswith("model/")]
    assert bare.values["scheduler"] == whole.values["scheduler"]
    for name, tensor in bare.tensors.items():
        assert tensor.pieces == whole.tensors[name].pieces
