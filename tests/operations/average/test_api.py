import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import shardfmt as sf
from tests.interop.hf_models import normal_weights, write_hf
from tests.ranks import run_ranks
from tests.tensors import assert_same


def files(tmp_path, *states):
    paths = [tmp_path / f"{index}.safetensors" for index in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        save_file(state, path)
    return paths


@pytest.fixture
def soup(tmp_path):
    """Three models in three layouts and formats, and their weights."""
    models = [write_hf(tmp_path / f"m{seed}", seed=seed, files=1 + seed) for seed in range(3)]
    sf.reshard(tmp_path / "m0", tmp_path / "tp4", tp=4, pp=2)
    torch.save(models[2] | {"lm_head.weight": models[2]["model.embed_tokens.weight"]}, tmp_path / "flat.pt")
    return [tmp_path / "tp4", tmp_path / "m1", tmp_path / "flat.pt"], models


@pytest.mark.parametrize("weights", [None, [0.5, 2, 1.5], [0, 1, 1]])
def test_the_mean_of_any_layouts_keeps_the_first_ones_form(tmp_path, soup, weights):
    sources, models = soup
    sf.average(sources, tmp_path / "mean", weights=weights)
    first, mean, shares = sf.open(sources[0]), sf.open(tmp_path / "mean"), weights or [1, 1, 1]
    for key in models[0]:
        expected = sum(share * model[key].double() for share, model in zip(shares, models, strict=True))
        assert_same(mean.read(f"model/{key}"), (expected / sum(shares)).float(), key)
        assert mean.tensors[f"model/{key}"].rules == first.tensors[f"model/{key}"].rules
    assert (mean.aliases, mean.metadata.mesh) == (first.aliases, first.metadata.mesh)
    assert dict(mean.attachments) == dict(first.attachments) != {}
    sf.verify(tmp_path / "mean")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float64])
def test_tensors_larger_than_the_budget_are_rounded_once(tmp_path, dtype):
    states = [normal_weights({"w": (301, 257)}, seed, dtype) for seed in range(5)]
    sf.average(files(tmp_path, *states), tmp_path / "mean", max_memory="1MiB")
    expected = sum(state["w"].double() for state in states) / 5
    assert_same(sf.open(tmp_path / "mean").read("model/w"), expected.to(dtype))


def test_extreme_values_and_shapes_survive(tmp_path):
    state = {
        "half": torch.tensor([65504.0, -0.0, float("inf")]).half(),
        "double": torch.tensor(2.0**1023, dtype=torch.float64),
        "complex": torch.tensor([1 + 2j]),
        "none": torch.ones(0, 3),
    }
    sf.average(files(tmp_path, state, state, state), tmp_path / "mean")
    for key, value in state.items():
        assert_same(sf.open(tmp_path / "mean").read(f"model/{key}"), value, key)


def test_counters_are_the_first_sources_and_quantized_weights_are_refused(tmp_path):
    states = [{"seen": torch.tensor(n), "mask": torch.eye(2).bool()} for n in (5, 9)]
    report = sf.average(files(tmp_path, *states), tmp_path / "mean")
    assert sf.open(tmp_path / "mean").read("model/seen") == 5
    assert "model/seen" in report.notices[0]
    states = [{"q": torch.full((2, 2), n, dtype=torch.int8)} for n in (5, 9)]
    with pytest.raises(sf.MismatchError, match="quantized"):
        sf.average(files(tmp_path, *states), tmp_path / "refused")
    assert not list((tmp_path / "refused").rglob("*.*"))


def test_optimizer_state_is_left_behind(tmp_path):
    models = [torch.nn.Linear(2, 3) for _ in range(2)]
    for step, model in enumerate(models):
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        sf.save({"model": model, "optimizer": optimizer, "step": step}, tmp_path / str(step))
    report = sf.average([tmp_path / "0", tmp_path / "1"], tmp_path / "mean")
    mean = torch.nn.Linear(2, 3)
    sf.load({"model": mean}, tmp_path / "mean")
    assert_same(mean.weight, (models[0].weight + models[1].weight) / 2)
    assert report.tensors == 2 and not sf.open(tmp_path / "mean").values
    assert "optimizer, step" in report.notices[0]


def test_a_tie_that_one_source_lacks_is_undone(tmp_path):
    tied = write_hf(tmp_path / "m")
    (apart,) = files(tmp_path, tied | {"lm_head.weight": torch.zeros(31, 16)})
    sf.average([tmp_path / "m", apart], tmp_path / "mean")
    mean, table = sf.open(tmp_path / "mean"), tied["model.embed_tokens.weight"]
    assert_same(mean.read("model/lm_head.weight"), table / 2)
    assert_same(mean.read("model/model.embed_tokens.weight"), table)


def test_every_mismatch_is_in_one_error(tmp_path):
    one = torch.ones
    states = [{"a": one(2), "b": one(2)}, {"a": one(3), "c": one(2)}, {"a": one(2), "b": one(2).half()}]
    with pytest.raises(sf.MismatchError) as error:
        sf.average(files(tmp_path, *states), tmp_path / "mean")
    for fault in (
        "1.safetensors lacks b",
        "also has c",
        "a as float32 (3,)",
        "2.safetensors has b as float16",
    ):
        assert fault in str(error.value)
    assert not (tmp_path / "mean").exists()


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, float("nan")], [1, float("inf")], ["a", 1], 3])
def test_weights_that_give_no_mean_are_refused(tmp_path, weights):
    with pytest.raises(sf.UsageError, match="weights"):
        sf.average(["a", "b"], tmp_path / "mean", weights=weights)


def test_no_source_is_overwritten(soup):
    sources, _ = soup
    with pytest.raises(sf.UsageError, match="never changed"):
        sf.average(sources, sources[1], overwrite=True)


def _average(rank, sources, output):
    return sf.average(sources, output, group=dist.group.WORLD)


def test_two_ranks_give_what_one_process_does(tmp_path, soup):
    sources, _ = soup
    alone = sf.average(sources, tmp_path / "one")
    for report in run_ranks(2, _average, sources, tmp_path / "two"):
        assert report.bytes_written == alone.bytes_written
    one, two = sf.open(tmp_path / "one"), sf.open(tmp_path / "two")
    for name in one.tensors:
        assert_same(two.read(name), one.read(name), name)


def test_a_compiled_model_is_averaged_with_a_plain_one(tmp_path):
    sf.save({"model": {"w": torch.tensor([1.0])}}, tmp_path / "plain")
    sf.save({"model": {"_orig_mod.module.w": torch.tensor([3.0])}}, tmp_path / "compiled")
    sf.average([tmp_path / "plain", tmp_path / "compiled"], tmp_path / "mean")
    assert sf.open(tmp_path / "mean").read("model/w").tolist() == [2.0]
