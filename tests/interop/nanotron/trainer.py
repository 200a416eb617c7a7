"""Runs nanotron 0.4's own trainer on CPU ranks. Its code is unchanged: CUDA is patched away from outside.

The model's forward pass needs flash attention, so gradients are made up, alike on every mesh.
"""

import functools
import importlib
import os
import sys
import types
import zlib
from unittest import mock

import torch
import torch.distributed as dist

_FLASH_MODULES = ["", ".flash_attn_interface", ".layers.rotary", ".ops.triton.layer_norm"]


def run_config(folder, tp=1, pp=1, dp=1, zero=0):
    model = {
        "is_llama_config": True,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_hidden_layers": 4,
        "max_position_embeddings": 16,
        "tie_word_embeddings": True,
        "vocab_size": 72,
    }
    schedule = {
        "learning_rate": 0.01,
        "lr_warmup_steps": 10,
        "lr_warmup_style": "linear",
        "min_decay_lr": 0.0,
    }
    adam = {"adam_beta1": 0.9, "adam_beta2": 0.95, "adam_eps": 1e-8, "torch_adam_is_fused": False}
    return {
        "checkpoints": {"checkpoints_path": str(folder), "checkpoint_interval": 1},
        "data": {"dataset": None, "seed": 1},
        "general": {"project": "test", "run": "test", "seed": 1, "ignore_sanity_checks": True},
        "logging": {"log_level": "error", "log_level_replica": "error"},
        "model": {"dtype": "bfloat16", "init_method": {"std": 0.02}, "model_config": model},
        "optimizer": {
            "zero_stage": zero,
            "accumulate_grad_in_fp32": True,
            "clip_grad": None,
            "weight_decay": 0.01,
            "learning_rate_scheduler": schedule,
            **adam,
        },
        "parallelism": {"tp": tp, "pp": pp, "dp": dp, "pp_engine": "1f1b", "tp_mode": "REDUCE_SCATTER"},
        "tokenizer": {},
        "tokens": {
            "micro_batch_size": 4 // dp,
            "batch_accumulation_per_replica": 1,
            "sequence_length": 16,
            "train_steps": 100,
        },
    }


def _on_cpu(function):
    def moved(item):
        return "cpu" if isinstance(item, str | torch.device) and str(item).startswith("cuda") else item

    @functools.wraps(function)
    def patched(*args, **kwargs):
        return function(*map(moved, args), **{key: moved(item) for key, item in kwargs.items()})

    return patched


def patch_out_cuda():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
    for name in ("empty", "zeros", "ones", "full", "arange", "tensor", "as_tensor", "zeros_like"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_cpu(torch.Tensor.to)
    torch.cuda.set_device = lambda device: None
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor, *args, **kwargs: all_reduce(tensor.data, *args, **kwargs)


def start_trainer(package, config_file):
    """The trainer as it stands before its first step. It has resumed, if its config says so."""
    patch_out_cuda()
    sys.path.insert(0, str(package))
    sys.modules.update({f"flash_attn{name}": mock.MagicMock() for name in _FLASH_MODULES})
    # Its logging and its config import each other.
    sys.modules["nanotron.config.config"] = types.SimpleNamespace(LoggingArgs=None)
    importlib.import_module("nanotron.logging")
    del sys.modules["nanotron.config.config"]
    module = importlib.import_module("nanotron.trainer")
    module.RotaryEmbedding.init_rotary_embeddings = lambda self: None
    return module.DistributedTrainer(str(config_file))


def _parameters(trainer):
    """Each parameter with its whole shape, and the place in that of each element of it and of its master."""
    offsets = getattr(trainer.optimizer, "param_name_to_dp_rank_offsets", None)
    for name, parameter in trainer.unwrapped_model.get_named_params_with_correct_tied():
        info = parameter.get_sharded_info() if parameter.is_sharded else None
        shape = tuple(map(int, info.unsharded_shape if info else parameter.shape))
        whole = places = torch.arange(torch.Size(shape).numel()).view(shape)
        if info:
            places = torch.empty(parameter.shape, dtype=torch.int64)
            for pair in info.local_global_slices_pairs:
                places[pair.local_slices] = whole[pair.global_slices]
        span = offsets and offsets[name][trainer.parallel_context.dp_pg.rank()]
        yield name, parameter, shape, places, places.flatten()[slice(*span)] if span else places


def step(trainer, number):
    for name, _, shape, _, places in _parameters(trainer):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + number)
        master = trainer.grad_accumulator.get_parameter_for_optimizer(name)
        master.grad = torch.randn(shape, generator=generator).flatten()[places]
    trainer.optimizer.step()
    trainer.lr_scheduler.step()
    trainer.iteration_step = number


def shards(trainer):
    """What this rank holds in memory, under shardfmt's names: the whole shape, the places and the values."""
    optimizer, found = trainer.optimizer, {}
    while not isinstance(optimizer, torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    for name, parameter, shape, places, master_places in _parameters(trainer):
        master = trainer.grad_accumulator.get_parameter_for_optimizer(name)
        found[f"model/{name}"] = shape, places, parameter.data.clone()
        for key, tensor in {**optimizer.state[master], "master": master}.items():
            where = ((), torch.tensor(0)) if key == "step" else (shape, master_places)
            found[f"optimizer/state/{name}/{key}"] = *where, tensor.detach().clone()
    return found


def joined(ranks):
    """Whole tensors from every rank's `shards`, which must cover them and agree where they overlap."""
    wholes = {}
    for name in {name for held in ranks for name in held}:
        parts = [held[name] for held in ranks if name in held]
        whole = torch.full(parts[0][0], torch.nan, dtype=parts[0][2].dtype)
        for _, places, values in parts:
            whole.view(-1)[places] = values
        assert not whole.isnan().any(), name
        assert all(torch.equal(whole.view(-1)[places], values) for _, places, values in parts), name
        wholes[name] = whole
    return wholes
