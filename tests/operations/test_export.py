import json
import os

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import shardfmt as sf
from shardfmt.storage.local import LocalStore
from tests.interop.hf_models import CONFIG, INDEX, assert_same_weights, contents, read_hf, write_hf
from tests.ranks import outcome, run_ranks
from tests.tensors import assert_same


@pytest.fixture
def weights(tmp_path):
    """A model in `s`, at tp 4, and its weights."""
    weights = write_hf(tmp_path / "m")
    sf.reshard(tmp_path / "m", tmp_path / "s", tp=4)
    return weights


def test_a_real_model_goes_to_tp_3_and_back_with_identical_logits(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.interop.tiny_models import download_real_model

    original = download_real_model()
    sf.reshard(original, tmp_path / "tp3", tp=3)
    sf.export(tmp_path / "tp3", tmp_path / "back", format="hf", max_file_size="100MB")
    assert len(sf.open(tmp_path / "tp3").tensors["model/model.layers.29.self_attn.k_proj.weight"].pieces) == 3

    def logits(folder):
        tokens = AutoTokenizer.from_pretrained(folder)("Shards go there and back.", return_tensors="pt")
        with torch.no_grad():
            return AutoModelForCausalLM.from_pretrained(folder)(**tokens).logits

    assert_same(logits(tmp_path / "back"), logits(original))


@pytest.mark.parametrize("cap", [1, 3000, 9000])
def test_files_are_capped_and_indexed(tmp_path, weights, cap):
    out = tmp_path / "o"
    report = sf.export(tmp_path / "s", out, format="hf", max_file_size=cap)
    assert_same_weights(read_hf(out), weights)
    files = {file.name: load_file(file) for file in out.glob("*.safetensors")}
    assert all((out / name).stat().st_size <= cap or len(held) == 1 for name, held in files.items())
    assert json.loads((out / INDEX).read_text()) == {
        "metadata": {"total_size": sum(value.nbytes for value in weights.values())},
        "weight_map": {key: name for name, held in files.items() for key in held},
    }
    assert (report.tensors, report.bytes_written) == (len(weights), sum(map(len, contents(out).values())))


def test_a_small_model_is_one_file_with_its_companions_unchanged(tmp_path, weights):
    report = sf.export(tmp_path / "s", tmp_path / "o", format=" HF ")
    before, after = contents(tmp_path / "m"), contents(tmp_path / "o")
    assert after.keys() == before.keys() and report.notices == []
    assert all(after[name] == before[name] for name in ("config.json", "tokenizer.json"))


def test_a_cast_reaches_the_config(tmp_path, weights):
    sf.export(tmp_path / "s", tmp_path / "o", format="hf", dtype=torch.bfloat16)
    assert_same_weights(read_hf(tmp_path / "o"), {key: value.bfloat16() for key, value in weights.items()})
    assert json.loads((tmp_path / "o/config.json").read_text()) == CONFIG | {"torch_dtype": "bfloat16"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.float8_e4m3fn])
def test_a_cast_streams_and_leaves_integers_alone(tmp_path, dtype):
    large = torch.linspace(-460, 460, 300_001)
    large[7] = float("nan")
    save_file({"large": large, "count": torch.tensor(3), "none": torch.ones(0)}, tmp_path / "w.safetensors")
    sf.export(tmp_path / "w.safetensors", tmp_path / "o", format="hf", dtype=dtype, max_memory="1MiB")
    expected = {"large": large.to(dtype), "count": torch.tensor(3), "none": torch.ones(0).to(dtype)}
    assert_same_weights(read_hf(tmp_path / "o"), expected)


@pytest.mark.parametrize(
    ("value", "dtype"), [(65520.0, "fp16"), (-3.4e38, "bf16"), (470.0, "F8_E4M3"), (float("inf"), "F8_E4M3")]
)
def test_overflow_is_refused_and_leaves_nothing(tmp_path, value, dtype):
    tensors = {"fine": torch.ones(500), "w": torch.tensor([float("nan"), value])}
    save_file(tensors, tmp_path / "w.safetensors")
    with pytest.raises(sf.UsageError, match=r"w holds the value .* wider range"):
        sf.export(tmp_path / "w.safetensors", tmp_path / "o", format="hf", dtype=dtype, max_file_size=1)
    assert not (tmp_path / "o").exists()


def test_an_infinity_that_was_there_stays(tmp_path):
    mask = torch.tensor([float("-inf"), 65519.0])
    save_file({"mask": mask}, tmp_path / "w.safetensors")
    sf.export(tmp_path / "w.safetensors", tmp_path / "o", format="hf", dtype="float16")
    assert_same_weights(read_hf(tmp_path / "o"), {"mask": mask.half()})


@pytest.mark.parametrize("tied", [True, False])
def test_only_a_head_that_transformers_ties_again_is_left_out(tmp_path, tied):
    weights = write_hf(tmp_path / "m")
    table = weights["model.embed_tokens.weight"]
    attachments = {"config.json": json.dumps(CONFIG | {"tie_word_embeddings": tied}).encode(), "run.py": b"x"}
    state = {"model": {"lm_head.weight": table, **weights}, "step": 3}
    sf.save(state, tmp_path / "c", attachments=attachments)
    report = sf.export(tmp_path / "c", tmp_path / "o", format="hf")
    expected = weights | ({} if tied else {"lm_head.weight": table})
    assert_same_weights(read_hf(tmp_path / "o"), expected)
    assert contents(tmp_path / "o").keys() == {"config.json", "model.safetensors"}
    assert all(word in " ".join(report.notices) for word in ("run.py", "step", "tokenizer"))


def test_the_optimizers_files_are_not_needed(tmp_path):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    sf.save({"model": model, "optimizer": optimizer}, tmp_path / "c")
    (
        tmp_path / "c" / sf.open(tmp_path / "c").tensors["optimizer/state/weight/exp_avg"].pieces[0].file
    ).unlink()
    sf.export(tmp_path / "c", tmp_path / "o", format="hf")
    assert_same_weights(read_hf(tmp_path / "o"), model.state_dict())


def test_single_files(tmp_path, weights):
    for format in ("safetensors", "torch"):
        report = sf.export(tmp_path / "s", tmp_path / format, format=format, dtype="bf16")
        assert (report.format, report.bytes_written) == (format, (tmp_path / format).stat().st_size)
        with pytest.raises(sf.ExistsError):
            sf.export(tmp_path / "s", tmp_path / format, format=format)
        stored = sf.open(tmp_path / format)
        name = next(name for name in stored.tensors if name.endswith("model.norm.weight"))
        assert_same(stored.read(name), weights["model.norm.weight"].bfloat16())


@pytest.mark.parametrize(
    "options", [{"format": "gguf"}, {"optimizer": True}, {"dtype": "int8"}, {"max_file_size": 0}]
)
def test_options_that_make_no_sense_are_refused(tmp_path, weights, options):
    with pytest.raises(sf.UsageError):
        sf.export(tmp_path / "s", tmp_path / "o", **{"format": "hf"} | options)


def _export(rank, source, destinations):
    done = []
    options = {"format": "hf", "max_file_size": 3000, "progress": done.append, "group": dist.group.WORLD}
    return outcome(sf.export, source, destinations[rank], **options), done[0].total_bytes


def test_two_ranks_write_what_one_process_does(tmp_path, weights):
    alone = sf.export(tmp_path / "s", tmp_path / "one", format="hf", max_file_size=3000)
    for report, share in run_ranks(2, _export, tmp_path / "s", [tmp_path / "two"] * 2):
        assert report.bytes_written == alone.bytes_written
        assert alone.bytes_written / 3 < share < alone.bytes_written * 2 / 3
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_ranks_that_do_not_share_the_folder_commit_nothing(tmp_path, weights, monkeypatch):
    monkeypatch.setattr("shardfmt.storage.visibility.VISIBILITY_SECONDS", 0)
    for error, _ in run_ranks(2, _export, tmp_path / "s", [tmp_path / "a", tmp_path / "b"]):
        assert "all ranks must share it" in str(error)
    assert not (tmp_path / "a").exists() and not (tmp_path / "b" / INDEX).exists()


def _killed_at(rank, call, source, destination):
    """Export, and die just before the given change to the folder."""
    calls = iter(range(1000))

    def dying(method):
        def wrapper(*args, **kwargs):
            if next(calls) == call:
                os._exit(1)
            return method(*args, **kwargs)

        return wrapper

    for name in ("write", "link", "unlink"):
        setattr(os, name, dying(getattr(os, name)))
    sf.export(source, destination, format="hf", max_file_size=1, max_memory="1MiB")
    return "done"


def test_a_killed_export_is_never_taken_for_whole_and_blocks_nothing(tmp_path):
    (tmp_path / "m").mkdir()
    tensors = {"a": torch.ones(3), "b": torch.zeros(2)}
    save_file(tensors, tmp_path / "m/model.safetensors")
    for call in range(100):
        out = tmp_path / f"o{call}"
        if run_ranks(1, _killed_at, call, tmp_path / "m", out, may_die=True) == ["done"]:
            break
        if not (out / INDEX).exists():
            with pytest.raises(sf.NotFoundError):
                sf.open(out)
            sf.export(tmp_path / "m", out, format="hf")
            assert [name for name in contents(out) if not name.endswith(".tmp")] == ["model.safetensors"]
        assert_same_weights(read_hf(out), tensors)
        assert len(sf.open(out).tensors) == 2
    assert 8 < call < 99


def test_a_failure_removes_only_what_was_written(tmp_path, weights, monkeypatch):
    (tmp_path / "o").mkdir()
    (tmp_path / "o/README.md").write_text("mine")
    with pytest.raises(sf.ExistsError, match="README"):
        sf.export(tmp_path / "s", tmp_path / "o", format="hf")
    publish = LocalStore.publish

    def full_at_the_end(self, path, *args, **kwargs):
        if path == INDEX:
            raise sf.StorageError("the disk is full")
        publish(self, path, *args, **kwargs)

    monkeypatch.setattr(LocalStore, "publish", full_at_the_end)
    with pytest.raises(sf.StorageError):
        sf.export(tmp_path / "s", tmp_path / "o", format="hf", max_file_size=3000, overwrite=True)
    assert contents(tmp_path / "o") == {"README.md": b"mine"}
    sf.export(tmp_path / "s", tmp_path / "o", format="hf", overwrite=True)
    assert (tmp_path / "o/README.md").read_text() == "mine"


def test_a_model_is_overwritten_only_where_one_step_does_it(tmp_path, weights):
    write_hf(tmp_path / "o", seed=1)
    before = contents(tmp_path / "o")
    for options in ({"dtype": "bf16"}, {"max_file_size": 3000}):
        with pytest.raises(sf.ExistsError, match="cannot be replaced in one step"):
            sf.export(tmp_path / "s", tmp_path / "o", format="hf", overwrite=True, **options)
        assert contents(tmp_path / "o") == before
    sf.export(tmp_path / "s", tmp_path / "o", format="hf", overwrite=True)
    assert_same_weights(read_hf(tmp_path / "o"), weights)


def test_the_source_is_never_the_destination(tmp_path, weights):
    before = contents(tmp_path / "m")
    for destination, format in (("m", "hf"), ("m/model.safetensors", "safetensors")):
        with pytest.raises(sf.UsageError, match="never changed"):
            sf.export(tmp_path / "m", tmp_path / destination, format=format, overwrite=True)
    assert contents(tmp_path / "m") == before


def test_a_note_of_unfinished_files_cannot_reach_outside_its_folder(tmp_path, weights):
    (tmp_path / "o").mkdir()
    (tmp_path / "o/link").symlink_to(tmp_path / "m")
    for path in ("../m/config.json", "link/config.json"):
        note = {"job": "0", "files": [path], "last": INDEX}
        (tmp_path / "o/.shardfmt-unfinished.json").write_text(json.dumps(note))
        with pytest.raises(sf.CheckpointError):
            sf.export(tmp_path / "s", tmp_path / "o", format="hf")
        assert (tmp_path / "m/config.json").exists()


def test_a_model_saved_over_the_remains_of_a_killed_export_is_not_cleared_away(tmp_path, weights):
    write_hf(tmp_path / "o")
    note = {"job": "0", "files": ["config.json"], "last": INDEX}
    (tmp_path / "o/.shardfmt-unfinished.json").write_text(json.dumps(note))
    before = contents(tmp_path / "o")
    with pytest.raises(sf.ExistsError):
        sf.export(tmp_path / "s", tmp_path / "o", format="hf", overwrite=True)
    assert contents(tmp_path / "o") == before


def test_a_folder_may_be_on_any_store(tmp_path, weights):
    uri = f"memory://export/{tmp_path.name}"
    sf.export(tmp_path / "s", uri, format="hf", max_file_size=3000)
    sf.export(uri, tmp_path / "o", format="hf")
    assert_same_weights(read_hf(tmp_path / "o"), weights)


@pytest.mark.parametrize("metadata", [{}, {"lora_adapter_metadata": '{"unet.lora_alpha": 9}'}])
def test_a_lora_of_diffusers_keeps_its_name_and_its_scale_through_an_average(tmp_path, metadata):
    name, factors = "pytorch_lora_weights.safetensors", {"unet.to_q.lora_A.weight": torch.ones(1, 2)}
    save_file(factors, tmp_path / name, metadata)
    sf.average([tmp_path / name] * 2, tmp_path / "mean")
    assert not sf.export(tmp_path / "mean", tmp_path / "out", format="hf").notices
    assert not sf.export(tmp_path / "mean", tmp_path / "one.safetensors", format="safetensors").notices
    for path in (tmp_path / "out" / name, tmp_path / "one.safetensors"):
        assert safe_open(path, "pt").metadata() == {"format": "pt", **metadata}


def test_every_json_file_is_written_as_transformers_reads_it_or_named(tmp_path):
    text = '{"top_k": 5, "pad": "é", "limit": Infinity}'
    recoded = {"generation_config.json": text.encode("utf-16"), "tokenizer.json": text.encode("utf-8-sig")}
    sound = {"vocab.json": b'{"a":\r\n0}', "merges.txt": b"{,"}
    broken = {
        "tokenizer_config.json": b'{"a": 1,}',
        "added_tokens.json": b"",
        "special_tokens_map.json": '{"pad": "é"}'.encode("latin-1"),
    }
    sf.save({"model": {"w": torch.ones(2)}}, tmp_path / "c", attachments=recoded | sound | broken)
    notices = sf.export(tmp_path / "c", tmp_path / "out", format="hf").notices
    for name, data in (dict.fromkeys(recoded, text.encode()) | sound | broken).items():
        assert (tmp_path / "out" / name).read_bytes() == data
    assert {notice.split()[0] for notice in notices if "will not load" in notice} == broken.keys()
    with pytest.raises(sf.DamagedError, match=r"^the attached config\.json"):
        sf.export(tmp_path / "c", tmp_path / "bad", format="hf", attachments={"config.json": b"{,"})
