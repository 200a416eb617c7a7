"""load, diff and average see a model through its layout."""

import json

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.interop.hf_models import assert_same_weights, normal_weights, read_hf
from tests.interop.nanotron.plain_forward import LLAMA, write_nanotron
from tests.interop.tiny_models import load_whole, logits
from tests.ranks import run_ranks
from tests.tensors import assert_same

EXPERTS = "model.layers.0.mlp.experts"
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 4,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "num_experts": 2,
    "moe_intermediate_size": 6,
    "vocab_size": 5,
}
ATTACHED = {"config.json": json.dumps(CONFIG).encode()}
APART = normal_weights(
    {"model.embed_tokens.weight": (5, 4)}
    | {f"{EXPERTS}.{e}.{part}_proj.weight": (6, 4) for e in range(2) for part in ("gate", "up")}
)


def fused(tensors):
    pairs = [[tensors[f"{EXPERTS}.{e}.{part}_proj.weight"] for part in ("gate", "up")] for e in range(2)]
    return {
        "model.embed_tokens.weight": tensors["model.embed_tokens.weight"],
        f"{EXPERTS}.gate_up_proj": torch.stack([torch.cat(pair) for pair in pairs]),
    }


class Trainer:
    """Parameters under the given names, trained on gradients that equal them."""

    def __init__(self, weights):
        self.model = nn.Module()
        for key, tensor in weights.items():
            module = self.model
            *path, leaf = key.split(".")
            for name in path:
                if not hasattr(module, name):
                    module.add_module(name, nn.Module())
                module = getattr(module, name)
            module.register_parameter(leaf, nn.Parameter(tensor.clone()))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def step(self, idle=None):
        for name, parameter in self.model.named_parameters():
            parameter.grad = None if idle and name.startswith(idle) else parameter.detach().clone()
        self.optimizer.step()
        self.scheduler.step()


@pytest.mark.parametrize("direction", ["fusing", "unfusing"])
def test_training_goes_on_in_the_other_layout(direction, tmp_path):
    old, new = (APART, fused(APART)) if direction == "fusing" else (fused(APART), APART)
    saver, loader = Trainer(old), Trainer({key: torch.zeros_like(value) for key, value in new.items()})
    unbroken = Trainer(new)
    for trainer in (saver, saver, unbroken, unbroken):
        trainer.step()
    sf.save(saver.state, tmp_path / "c", attachments=ATTACHED)
    sf.load(loader.state, tmp_path / "c")
    for trainer in (loader, unbroken):
        trainer.step()
    assert_same_weights(loader.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize(("steps_before", "message"), [(0, "has no step"), (1, "their step differs")])
def test_experts_that_have_taken_different_steps_load_only_as_weights(steps_before, message, tmp_path):
    saver, loader = Trainer(APART), Trainer(fused(APART))
    for _ in range(steps_before):
        saver.step()
    saver.step(idle=f"{EXPERTS}.1")
    sf.save(saver.state, tmp_path / "c", attachments=ATTACHED)
    with pytest.raises(sf.MismatchError, match=message):
        sf.load(loader.state, tmp_path / "c")
    sf.load({"model": loader.model}, tmp_path / "c")
    assert_same_weights(loader.model.state_dict(), fused(saver.model.state_dict()))


def _load_a_stage(rank, path):
    """Rank 0 has just the embedding, so it cannot tell the layout. Ranks 1 and 2 share the experts."""
    if rank == 0:
        tensor = torch.empty(5, 4)
        sf.load({"policy": {"model.embed_tokens.weight": tensor}}, path, rename={"model": "policy"})
        return tensor
    layout = sf.Mesh(tp=2).layout((2, 12, 4), sf.Split("tp", 1, [6, 6]), rank=rank - 1)
    tensor = torch.empty(layout.shape)
    sf.load(
        {"policy": {f"{EXPERTS}.gate_up_proj": sf.Shard(tensor, layout)}}, path, rename={"model": "policy"}
    )
    return tensor


def test_stages_and_shards_agree_on_the_layout(tmp_path):
    sf.save({"model": APART}, tmp_path / "c", attachments=ATTACHED)
    embedding, *shards = run_ranks(3, _load_a_stage, tmp_path / "c")
    assert_same(embedding, APART["model.embed_tokens.weight"])
    for rank, shard in enumerate(shards):
        halves = fused(APART)[f"{EXPERTS}.gate_up_proj"].chunk(2, 1)
        assert_same(shard, torch.cat([half.chunk(2, 1)[rank] for half in halves], 1))


@pytest.mark.parametrize("config", [b"not JSON", b'{"model_type": "qwen3_moe", "hidden_size": "?"}'])
def test_a_config_that_is_of_no_use_does_not_stop_a_load(config, tmp_path):
    sf.save({"model": APART}, tmp_path / "c", attachments={"config.json": config})
    state = {key: torch.zeros_like(value) for key, value in APART.items()}
    report = sf.load({"model": state | {"new": torch.ones(1)}}, tmp_path / "c", allow_missing=True)
    assert report.missing == ["model/new"]
    assert_same_weights(state, APART)


def test_a_nanotron_checkpoint_fills_a_transformers_model_and_equals_its_export(tmp_path):
    write_nanotron(tmp_path / "n", LLAMA)
    sf.export(tmp_path / "n", tmp_path / "hf", format="hf")
    exported = load_whole(tmp_path / "hf")
    fresh = type(exported)(exported.config)
    sf.load({"model": fresh}, tmp_path / "n")
    assert_same(logits(fresh), logits(exported))
    for pair in (("n", "hf"), ("hf", "n")):
        report = sf.diff(*(tmp_path / name for name in pair), only="model")
        assert report.equal and report.compared == len(exported.state_dict())


def test_an_average_brings_the_rows_of_its_sources_into_one_order(tmp_path):
    for name, interleaved in (("a", True), ("b", False)):
        write_nanotron(tmp_path / name, LLAMA | {"rope_interleaved": interleaved})
        sf.export(tmp_path / name, tmp_path / f"{name}-hf", format="hf")
    a, b = read_hf(tmp_path / "a-hf"), read_hf(tmp_path / "b-hf")
    expected = {key: ((a[key].double() + b[key].double()) / 2).float() for key in a}
    for other in ("b", "b-hf"):
        sf.average([tmp_path / "a", tmp_path / other], tmp_path / f"{other}-soup")
        sf.export(tmp_path / f"{other}-soup", tmp_path / f"{other}-out", format="hf")
        assert_same_weights(read_hf(tmp_path / f"{other}-out"), expected)
