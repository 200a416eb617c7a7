"""Folders that transformers' Trainer, Accelerate, PEFT and diffusers have written."""

import json
import random

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import ProjectConfiguration, save_fsdp_model, save_fsdp_optimizer

import shardfmt as sf
from tests.peers.folders.live import as_if_launched, assert_same_state, converted, live_state, network, step
from tests.ranks import run_ranks
from tests.tensors import assert_same

Trainer = transformers.Trainer  # imported once, for all the ranks that are forked


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=13, **sizes))


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )


def allow_fsdp_on_cpu():
    initialize = AcceleratorState.__init__

    def keep_the_plugin(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = accelerate.DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = self.distributed_type

    AcceleratorState.__init__ = keep_the_plugin


def train(rank, folder, lora, state_dict_type):
    as_if_launched()
    options = {}
    if state_dict_type:
        allow_fsdp_on_cpu()
        options = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state_dict_type}}
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=10,
        save_steps=9,
        per_device_train_batch_size=1,
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.arange(12).view(4, 3)]
    trainer = Trainer(with_lora(llama()) if lora else llama(), arguments, train_dataset=data)
    trainer.train()
    return live_state(trainer.model, trainer.optimizer), random.getstate()


def trainers_optimizer(model):
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        [parameter for name, parameter in trained if ("norm" in name) == last] for last in (False, True)
    ]
    return torch.optim.AdamW([{"params": group} for group in groups])


@pytest.mark.parametrize("state_dict_type", [None, "FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_a_trainers_run(tmp_path, state_dict_type):
    ranks = run_ranks(2, train, tmp_path / "run", False, state_dict_type)
    assert sf.open(tmp_path / "run").path == str(tmp_path / "run" / "checkpoint-10")
    for path in converted(tmp_path / "run", tmp_path):
        model = llama(seed=1)
        optimizer = trainers_optimizer(model)
        sf.load({"model": model, "optimizer": optimizer}, path)
        assert_same_state(live_state(model, optimizer), ranks[0][0])
        checkpoint = sf.open(path)
        assert checkpoint.values["scheduler"]["last_epoch"] == 10
        assert json.loads(checkpoint.attachments["trainer_state.json"])["global_step"] == 10
        assert [state["python"] for state in checkpoint.values["rng_state"].values()] == [r[1] for r in ranks]


def test_a_trainers_run_of_an_adapter(tmp_path):
    expected = run_ranks(2, train, tmp_path / "run", True, None)[0][0]
    for path in converted(tmp_path / "run", tmp_path):
        checkpoint = sf.open(path)
        assert json.loads(checkpoint.attachments["adapter_config.json"])["r"] == 2
        for position, part in enumerate("AB"):
            name = f"base_model.model.model.layers.0.self_attn.q_proj.lora_{part}"
            assert_same(checkpoint.read(f"model/{name}.weight"), expected[f"{name}.default.weight"])
            moment = checkpoint.read(f"optimizer/state/{position}/exp_avg")
            assert_same(moment, expected[f"{name}.default.weight:exp_avg"])


@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter(tmp_path, safe):
    model = with_lora(llama())
    model.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    for path in converted(tmp_path / "adapter", tmp_path):
        checkpoint = sf.open(path)
        found = {name.removeprefix("model/"): checkpoint.read(name) for name in checkpoint.tensors}
        assert_same_state(found, peft.get_peft_model_state_dict(model))
        assert "adapter_config.json" in checkpoint.attachments


def save_two_models(rank, folder, safe):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    pairs = []
    for seed in range(2):
        model = network(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3 + seed))
        pairs.append((model, optimizer))
    accelerator.register_for_checkpointing(sf.DataPosition(episode=4))
    for _ in range(2):
        for pair in pairs:
            step(*pair)
        accelerator.save_state(safe_serialization=safe)
    return [live_state(*pair) for pair in pairs]


@pytest.mark.parametrize("safe", [True, False])
def test_accelerate_with_two_models(tmp_path, safe):
    (expected,) = run_ranks(1, save_two_models, tmp_path / "run", safe)
    for path in converted(tmp_path / "run", tmp_path):
        for suffix, saved in zip(("", "_1"), expected, strict=True):
            model = network(seed=9)
            optimizer = torch.optim.AdamW(model.parameters())
            sf.load({f"model{suffix}": model, f"optimizer{suffix}": optimizer}, path)
            assert_same_state(live_state(model, optimizer), saved)
        values = sf.open(path).values
        assert (values["scheduler_1"]["step_size"], values["custom_checkpoint_0"]["episode"]) == (4, 4)


def save_with_fsdp(rank, root):
    as_if_launched()
    allow_fsdp_on_cpu()
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    step(model, optimizer)
    accelerator.save_state(root / "dcp")
    save_fsdp_model(plugin, accelerator, model, root / "rank files", use_dcp=False)
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, root / "rank files", use_dcp=False)
    return live_state(model, optimizer)


def test_accelerate_with_fsdp(tmp_path):
    expected = run_ranks(2, save_with_fsdp, tmp_path)[0]
    for form in ("dcp", "rank files"):
        for path in converted(tmp_path / form, tmp_path / f"{form} out"):
            model = network(seed=9)
            optimizer = torch.optim.AdamW(model.parameters())
            sf.load({"model": model, "optimizer": optimizer}, path)
            assert_same_state(live_state(model, optimizer), expected)


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, **blocks)


@pytest.mark.parametrize(
    "options",
    [{}, {"safe_serialization": False}, {"variant": "fp16", "max_shard_size": "10KB"}],
    ids=["plain", "pickled", "variant in shards"],
)
def test_diffusers(tmp_path, options):
    pipeline = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler(7))
    pipeline.save_pretrained(tmp_path / "pipeline", **options)
    sources = [(path, "unet") for path in converted(tmp_path / "pipeline", tmp_path)]
    for path, key in [*sources, (tmp_path / "pipeline" / "unet", "model")]:
        fresh = unet()
        sf.load({key: fresh}, path)
        assert_same_state(fresh.state_dict(), pipeline.unet.state_dict())
    attached = sf.open(tmp_path / "converted").attachments
    assert set(attached) == {"model_index.json", "unet/config.json", "scheduler/scheduler_config.json"}
