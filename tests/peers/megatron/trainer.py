"""Steps tiny GPT models with real megatron-core on CPU ranks, and saves them as Megatron-LM's trainer does.

Weights and gradients are seeded by a parameter's name, and each rank cuts out its shard by plain indexing. So
plain AdamW on the whole tensors gives the right answer, with no use of any checkpoint.
"""

import argparse
import dataclasses
import re
import warnings
import zlib

import torch
import torch.distributed as dist

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # of all the GPU libraries that are missing
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnBackend

from tests.peers.megatron import on_cpu
from tests.ranks import run_ranks

VOCABULARY, PADDED, STEPS, RATE, DECAY = 30, 32, 2, 0.01, 0.1
ROPE_BASE = 50_000  # high enough for some frequencies to be scaled
TOKENS = torch.tensor([[3, 29, 0, 17, 8, 8, 21]])
LLAMA = {
    "num_layers": 2,
    "hidden_size": 12,
    "ffn_hidden_size": 20,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 6,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}


@dataclasses.dataclass
class Case:
    form: str | None
    """The distributed optimizer's sharding type, "legacy" for its own file, "plain", or None for none."""
    model: dict = dataclasses.field(default_factory=dict)
    tied: bool = False
    legacy: bool = False
    bucket_size: int | None = None
    singleton: bool = False
    dtype: torch.dtype = torch.bfloat16
    logits: bool = False
    rope_scaling: bool = False


def save_cases(root, cases, tp=1, pp=1, dp=1, ep=1):
    """Saves each case in a run folder of its name. Returns for each the right tensors, and its logits."""
    results = run_ranks(tp * pp * dp, _rank, root, cases, tp, pp, ep, seconds=280)
    expected = {}
    for name, case in cases.items():
        shapes = {key: shape for result in results for key, shape in result[name][0].items()}
        expected[name] = _reference(shapes, case), results[0][name][1]
    return expected


def _rank(rank, root, cases, tp, pp, ep):
    warnings.simplefilter("ignore")
    on_cpu.patch()
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    return {name: _run(root / name, case, tp, pp, ep) for name, case in cases.items()}


def _seeded(name, shape, step):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + step)
    return (torch.randn(shape, generator=generator) * 0.3).bfloat16().float()


def _reference(shapes, case):
    expected = {}
    for name, shape in shapes.items():
        master = _seeded(name, shape, 0)
        if case.form:
            decay = DECAY if len(shape) > 1 else 0.0
            optimizer = torch.optim.AdamW([master], lr=RATE, weight_decay=decay)
            for step in range(STEPS):
                master.grad = _seeded(name, shape, step + 1)
                optimizer.step()
            state = {key: optimizer.state[master][key] for key in ("exp_avg", "exp_avg_sq")}
            for key, tensor in {"master": master, **state}.items():
                expected[f"optimizer/state/{name}/{key}"] = tensor
        expected[f"model/{name}"] = master.to(case.dtype)
    return expected


class _Shard:
    """A live parameter, with the name and the shape that it has in the whole model."""

    def __init__(self, model, name, parameter):
        config, tp = model.config, model.config.tensor_model_parallel_size
        first_layer = model.decoder.layers[0].layer_number - 1
        name = re.sub(r"(?<=layers\.)\d+", lambda found: str(int(found[0]) + first_layer), name)
        if config.num_moe_experts:
            each = config.num_moe_experts // config.expert_model_parallel_size
            first = each * parallel_state.get_expert_model_parallel_rank()
            name = re.sub(r"(?<=local_experts\.)\d+", lambda found: str(int(found[0]) + first), name)
        if model.share_embeddings_and_output_weights and name == "output_layer.weight":
            name = "embedding.word_embeddings.weight"
        self.name, self.parameter, self.shape, self.tp = name, parameter, list(parameter.shape), tp
        self.dim = parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None
        self.halves = 2 if "linear_fc1" in name and config.gated_linear_unit else 1
        if self.dim is not None:
            self.shape[self.dim] *= tp

    def seeded(self, step):
        whole = _seeded(self.name, self.shape, step)
        if self.dim is None:
            return whole
        rank = parallel_state.get_tensor_model_parallel_rank()
        return torch.cat([half.chunk(self.tp, self.dim)[rank] for half in whole.chunk(self.halves)])


def _build(case, tp, pp, ep):
    config = TransformerConfig(
        **{**LLAMA, **case.model},
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        use_cpu_initialization=True,
        params_dtype=case.dtype,
        pipeline_dtype=case.dtype,
        bf16=case.dtype == torch.bfloat16,
    )
    layer = get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization=config.normalization
    )
    model = GPTModel(
        config,
        layer,
        PADDED,
        16,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=case.tied,
        position_embedding_type="rope",
        rotary_base=ROPE_BASE,
        rope_scaling=case.rope_scaling,
    )
    return model.to(case.dtype)


def _train(model, shards, case):
    distributed = case.form != "plain"
    settings = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=distributed,
        overlap_grad_reduce=case.bucket_size is not None,  # without it there is one bucket
        bucket_size=case.bucket_size,
    )
    wrapped = DistributedDataParallel(model.config, settings, model)
    config = OptimizerConfig(
        lr=RATE,
        min_lr=RATE,
        weight_decay=DECAY,
        clip_grad=0.0,
        bf16=model.config.bf16,
        params_dtype=case.dtype,
        use_distributed_optimizer=distributed,
    )
    optimizer = get_megatron_optimizer(config, [wrapped])
    for group in optimizer.param_groups:
        group["weight_decay"] = DECAY * group["wd_mult"]  # the trainer's scheduler does this
    for step in range(STEPS):
        for shard in shards:
            shard.parameter.main_grad.copy_(shard.seeded(step + 1))
        optimizer.step()
    return optimizer


def _args(model, case):
    """The trainer's arguments: the config's fields, and those that it spells otherwise."""
    config = model.config
    fields = {key: item for key, item in vars(config).items() if not callable(item)}
    fields |= {
        "group_query_attention": True,
        "swiglu": config.gated_linear_unit,
        "norm_epsilon": config.layernorm_epsilon,
        "position_embedding_type": "rope",
        "rotary_base": ROPE_BASE,
        "use_rope_scaling": case.rope_scaling,
        "max_position_embeddings": 16,
        "num_experts": config.num_moe_experts,
        "vocab_size": VOCABULARY,
        "padded_vocab_size": PADDED,
        "untie_embeddings_and_output_weights": not case.tied,
        "data_parallel_size": parallel_state.get_data_parallel_world_size(),
        "consumed_train_samples": 24,
        "attention_backend": AttnBackend.auto,
    }
    return argparse.Namespace(**fields)


def _save(run, model, optimizer, case):
    folder = run / f"iter_{STEPS:07}"
    folder.mkdir(parents=True, exist_ok=True)
    state = {"args": _args(model, case), "checkpoint_version": 3.0, "iteration": STEPS}
    if case.legacy:
        _save_legacy(folder, state, model, optimizer, case)
    else:
        metadata = {"singleton_local_shards": case.singleton, "chained_optim_avoid_prefix": True}
        if case.form not in (None, "plain"):
            metadata["distrib_optim_sharding_type"] = case.form
        state["model"] = model.sharded_state_dict(metadata=dict(metadata))
        if optimizer:
            state["optimizer"] = optimizer.sharded_state_dict(state, metadata=dict(metadata))
        dist_checkpointing.save(state, str(folder), content_metadata=metadata)
    dist.barrier()
    if dist.get_rank() == 0:
        (run / "latest_checkpointed_iteration.txt").write_text(str(STEPS))


def _save_legacy(folder, state, model, optimizer, case):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    if model.config.pipeline_model_parallel_size > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}"
    if model.config.expert_model_parallel_size > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03}"
    (folder / name).mkdir(exist_ok=True)
    if case.form == "legacy":
        optimizer.save_parameter_state(folder / name / "distrib_optim.pt")
    state["model"] = model.state_dict()
    if optimizer:
        state["optimizer"] = optimizer.state_dict()
    if parallel_state.get_expert_data_parallel_rank() == 0:
        torch.save(state, folder / name / "model_optim_rng.pt")


def _run(run, case, tp, pp, ep):
    model = _build(case, tp, pp, ep)
    shards = [_Shard(model, name, parameter) for name, parameter in model.named_parameters()]
    for shard in shards:
        shard.parameter.data.copy_(shard.seeded(0))
    optimizer = _train(model, shards, case) if case.form else None
    _save(run, model, optimizer, case)
    logits = None
    if case.logits:
        length = TOKENS.shape[1]
        hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        with torch.no_grad():
            logits = model.eval()(TOKENS, torch.arange(length)[None], hidden)
    return {shard.name: shard.shape for shard in shards}, logits
