import shutil

import pytest
import torch

import shardfmt as sf
from tests.interop.megatron.folders import state, write_legacy
from tests.interop.reassembly.checks import assert_exact, assert_reads, edit, swap, weights_of

MODEL, OPTIMIZER = "model_optim_rng.pt", "distrib_optim.pt"


@pytest.mark.parametrize(
    ("tp", "pp", "virtual", "te", "tied"),
    [(1, 1, 1, False, True), (2, 2, 1, True, True), (2, 2, 2, False, False)],
)
def test_any_mesh(tp, pp, virtual, te, tied, tmp_path):
    expected = state(4, tied=tied)
    folder = write_legacy(tmp_path / "iter", expected, tp, pp, virtual, te)
    checkpoint = assert_exact(folder, expected, tmp_path / "out", tp=3 - tp, pp=4)
    assert checkpoint.metadata.mesh == {"pp": pp, "dp": 1, "tp": tp}


def save_ranks(folder, models, **common):
    for name, model in models.items():
        (folder / name).mkdir()
        torch.save({"model": model, **common}, folder / name / MODEL)


def test_a_second_number_may_be_the_expert_rank(tmp_path):
    experts, embedding = torch.randn(4, 3, 2), torch.randn(5, 2)
    models = {}
    for rank in range(2):  # Transformer Engine's grouped layers number their experts at the end
        own = {f"decoder.layers.0.mlp.experts.linear_fc1.weight{i}": experts[2 * rank + i] for i in range(2)}
        models[f"mp_rank_00_{rank:03}"] = {"embedding.word_embeddings.weight": embedding, **own}
    save_ranks(tmp_path, models)
    name = "model/decoder.layers.0.mlp.experts.local_experts.{}.linear_fc1.weight"
    expected = {name.format(index): expert for index, expert in enumerate(experts)}
    assert_reads(tmp_path, {"model/embedding.word_embeddings.weight": embedding, **expected})


def test_models_from_before_megatron_core(tmp_path):
    qkv, dense = torch.randn(6, 2), torch.randn(2, 4)
    models = {}
    for rank in range(2):
        layer = {"query_key_value.weight": qkv.chunk(2)[rank], "dense.weight": dense.chunk(2, 1)[rank]}
        encoder = {f"layers.0.self_attention.{name}": tensor for name, tensor in layer.items()}
        models[f"mp_rank_{rank:02}"] = {"language_model": {"encoder": encoder}}
    save_ranks(tmp_path, models, checkpoint_version=3.0)
    attention = "model/language_model.encoder.layers.0.self_attention"
    assert_reads(tmp_path, {f"{attention}.query_key_value.weight": qkv, f"{attention}.dense.weight": dense})
    edit(tmp_path / "mp_rank_00" / MODEL, lambda saved: saved.update(checkpoint_version=1.0))
    with pytest.raises(sf.UnsupportedError, match="other orders"):
        sf.open(tmp_path)


def test_shards_of_an_unknown_layer_are_not_joined_by_a_guess(tmp_path):
    save_ranks(tmp_path, {f"mp_rank_{rank:02}": {"mixer.A_log": torch.randn(4)} for rank in range(2)})
    with pytest.raises(sf.UnsupportedError, match=r"different parts of mixer\.A_log"):
        sf.open(tmp_path)


def test_stages_that_number_unknown_modules_alike_are_refused(tmp_path):
    save_ranks(
        tmp_path, {f"mp_rank_00_{stage:03}": {"blocks.0.weight": torch.randn(4)} for stage in range(2)}
    )
    with pytest.raises(sf.UnsupportedError, match=r"blocks\.0\.weight of their own"):
        sf.open(tmp_path)


def test_every_missing_or_cut_file_and_every_missing_folder_is_named(tmp_path):
    folder = write_legacy(tmp_path / "iter", state(), 2, 2)
    for file in sorted(folder.glob("*/*")):
        data, name = file.read_bytes(), f"{file.parent.name}/{file.name}"
        file.write_bytes(data[:-30])
        with pytest.raises(sf.DamagedError, match=name):
            sf.open(folder)
        file.unlink()
        with pytest.raises(sf.DamagedError, match=f"lacks {name}"):
            sf.open(folder)
        file.write_bytes(data)
    for name in ("mp_rank_01_001", "mp_rank_00_001"):
        shutil.rmtree(folder / name)
        with pytest.raises(sf.DamagedError, match=f"lacks {name}"):
            sf.open(folder)


@pytest.mark.parametrize("other", ["mp_rank_01_000", "mp_rank_00_001"])
def test_swapped_folders_are_known_by_the_ranks_that_wrote_them(other, tmp_path):
    folder = write_legacy(tmp_path / "iter", state(), 2, 2)
    for name in (MODEL, OPTIMIZER):
        swap(folder / "mp_rank_00_000" / name, folder / other / name)
    with pytest.raises(sf.DamagedError, match="another rank's folder"):
        sf.open(folder)


@pytest.mark.parametrize("name", [MODEL, OPTIMIZER])
def test_swapped_files_are_known_by_their_masters(name, tmp_path):
    folder = write_legacy(tmp_path / "iter", state())
    for file in folder.glob(f"*/{MODEL}"):
        edit(file, lambda saved: delattr(saved["args"], "rank"))
    swap(folder / "mp_rank_00" / name, folder / "mp_rank_01" / name)
    with pytest.raises(sf.DamagedError, match="swapped"):
        sf.open(folder)


def test_files_of_another_save(tmp_path):
    folder, other = write_legacy(tmp_path / "iter", state()), write_legacy(tmp_path / "other", state(seed=1))
    shutil.copy(other / "mp_rank_01" / OPTIMIZER, folder / "mp_rank_01")
    assert any("cannot be proved" in notice for notice in assert_reads(folder, weights_of(state())).notices)
    shutil.copytree(other / "mp_rank_01", folder / "mp_rank_02")
    with pytest.raises(sf.DamagedError, match="mixes two saves"):
        sf.open(folder)
    edit(folder / "mp_rank_01" / MODEL, lambda saved: saved.update(iteration=1))
    with pytest.raises(sf.DamagedError, match="from iteration 1"):
        sf.open(folder)


def test_without_its_optimizer_files_it_has_the_weights(tmp_path):
    folder = write_legacy(tmp_path / "iter", state())
    for file in folder.glob(f"*/{OPTIMIZER}"):
        file.unlink()
    assert_reads(folder, weights_of(state()))
    with pytest.raises(sf.DamagedError, match="lacks"):
        sf.verify(folder)


def test_one_ranks_file_is_exported_only_if_it_has_the_whole_model(tmp_path):
    split, whole = write_legacy(tmp_path / "split", state()), write_legacy(tmp_path / "whole", state(), tp=1)
    moved = shutil.copy(split / "mp_rank_00" / MODEL, tmp_path)
    for path in (split / "mp_rank_01" / MODEL, moved, whole / "mp_rank_00" / OPTIMIZER):
        with pytest.raises(sf.UsageError, match=r"not a whole checkpoint.*Megatron"):
            sf.export(path, tmp_path / "model.safetensors", format="safetensors")
    assert (
        sf.export(whole / "mp_rank_00" / MODEL, tmp_path / "model.safetensors", format="safetensors").tensors
        == 15
    )
