"""Trains tiny models with real DeepSpeed on CPU ranks, and asks the live engine for the right answers."""

import logging
import os
import sys
from itertools import chain

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

from tests.ranks import run_ranks

VOCABULARY, WIDTH, STEPS = 13, 7, 2
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}

deepspeed.utils.logger.setLevel(logging.ERROR)
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile an extension
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has it on any CPU, if slowly


def on_ranks(size, function, *args):
    """What `function(*args)` returns on each of `size` ranks."""
    return run_ranks(size, _start, size, function, args, seconds=280)


def _start(rank, size, function, args):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # unused: the ranks have met in a file
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return function(*args)


def config(stage, precision=BF16, zero=None, **more):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        **precision,
        **more,
    }


class Net(nn.Module):
    """Odd sizes, a parameter of one element, a frozen layer, a tied head, and buffers of two dtypes."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([1.5]))
        self.register_buffer("count", torch.tensor([3, 1 << 40]))
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.up, self.down = nn.Linear(WIDTH, 11), nn.Linear(11, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.down(self.up(self.frozen(self.embed(tokens))).tanh())
        return self.head(self.norm(hidden) * self.gain).float().square().mean()


def adamw(model):
    """Three groups. The last has fewer elements than there are ranks."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim == 2], "weight_decay": 0.2},
        {"params": [p for p in trained if p.ndim == 1 and p.numel() > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.numel() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=0.02)


def batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(VOCABULARY, (2, 5), generator=generator)


def train(engine, loss_of=None, steps=STEPS, rank=None):
    for step in range(steps):
        tokens = batch(step, dist.get_rank() if rank is None else rank)
        engine.backward(loss_of(tokens) if loss_of else engine(tokens))
        engine.step()


def live_state(engine, moments=True):
    """This rank's weights, masters and moments, under the names that shardfmt gives them."""
    model = engine.module
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        state = {f"model/{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state") and moments:
        engine.optimizer._relink_hp_params_optimizer_state()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            for key, tensor in _optimizer_state(engine, parameter, moments).items():
                state[f"optimizer/state/{name}/{key}"] = tensor.detach().clone()
    return state


def _optimizer_state(engine, parameter, moments):
    keys = ("exp_avg", "exp_avg_sq") if moments else ()
    if engine.zero_optimization_stage() or hasattr(parameter, "_hp_mapping"):
        state = {key: safe_get_full_optimizer_state(parameter, key) for key in keys}
        return {"master": safe_get_full_fp32_param(parameter), **state}
    wrapper = engine.optimizer
    if not hasattr(wrapper, "fp32_groups"):
        return {key: wrapper.state[parameter][key] for key in keys}
    masters = dict(zip(chain(*wrapper.fp16_groups), chain(*wrapper.fp32_groups), strict=True))
    master = masters[parameter]
    return {"master": master, **{key: wrapper.optimizer.state[master][key] for key in keys}}


def save_plain(root, cases):
    """Trains `Net` under each config, and saves it in a folder of the case's name."""
    expected = {}
    for name, settings in cases.items():
        torch.manual_seed(0)
        model = Net()
        engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=settings)
        steps = 0 if "fresh" in name else STEPS
        train(engine, steps=steps)
        client = {"epoch": 4, "seed": dist.get_rank()}
        engine.save_checkpoint(root / name, client_state=client, exclude_frozen_parameters="excluded" in name)
        expected[name] = live_state(engine, moments=steps > 0)
    return expected


def save_autotp(folder, stage, tp, options):
    """Returns the shards of this rank, and the whole weights from before they were split."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 16, "num_hidden_layers": 1, "pad_token_id": 0, "eos_token_id": 1, **options}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **sizes))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    whole = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    optimizer = {"type": "AdamW", "params": {"lr": 0.0, "torch_adam": True}}  # so the weights stay known
    settings = config(stage, tensor_parallel={"autotp_size": tp}, optimizer=optimizer)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)
    train(engine, lambda tokens: engine(tokens, labels=tokens).loss, rank=dist.get_rank() // tp)
    engine.save_checkpoint(folder)
    return live_state(engine), whole


class Fused(nn.Module):
    """An MLP whose first projection is three parts of different sizes."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            [nn.ModuleDict({"fused": nn.Linear(WIDTH, 14), "out": nn.Linear(14, WIDTH)})]
        )

    def forward(self, tokens):
        return self.layers[0].fused(self.embed(tokens)).float().square().mean()


def save_fused(folder):
    """Returns the whole weights from before they were split."""
    torch.manual_seed(0)
    model = Fused()
    whole = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    specs = [
        {
            "patterns": [r".*\.fused\.weight$"],
            "partition_type": "column",
            "shape": [[6, 4, 4], -1],
            "partition_dim": 0,
        },
        {"patterns": [r".*\.out\.weight$"], "partition_type": "row"},
    ]
    rules = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
    optimizer = {"type": "AdamW", "params": {"lr": 0.0, "torch_adam": True}}
    settings = config(1, tensor_parallel=rules, optimizer=optimizer)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)
    train(engine, rank=0)
    engine.save_checkpoint(folder)
    return whole


def save_pipeline(folder, stage, stages):
    """The first and the last layer are tied by their weight, and each has a bias of its own."""
    torch.manual_seed(dist.get_rank())
    layers = [
        TiedLayerSpec("ends", nn.Linear, WIDTH, WIDTH),
        LayerSpec(nn.Linear, WIDTH, 11),
        torch.tanh,
        LayerSpec(nn.Linear, 11, WIDTH),
        LayerSpec(nn.LayerNorm, WIDTH),
        TiedLayerSpec("ends", nn.Linear, WIDTH, WIDTH),
    ]
    model = PipelineModule(layers, stages, loss_fn=nn.MSELoss(), partition_method="uniform")
    settings = config(stage, gradient_accumulation_steps=2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=settings)
    data = iter([(torch.randn(2, WIDTH).bfloat16(), torch.randn(2, WIDTH).bfloat16()) for _ in range(8)])
    for _ in range(STEPS):
        engine.train_batch(data)
    engine.save_checkpoint(folder)
    return live_state(engine)


class Experts(nn.Module):
    """Two layers of experts, which may be divided over different numbers of ranks."""

    def __init__(self, sizes):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=4, ep_size=ep, use_rts=False) for ep in sizes
        )
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden)[0]
        return hidden.float().square().mean()


def save_experts(folder, sizes, settings):
    """Returns this rank's state, with its experts under their global numbers."""
    torch.manual_seed(dist.get_rank())
    model = Experts(sizes)
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"params": list(model.parameters()), "name": "all"}
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=settings)
    train(engine)
    engine.save_checkpoint(folder)
    state = {}
    for name, tensor in live_state(engine).items():
        before, marker, after = name.partition(".deepspeed_moe.experts.deepspeed_experts.")
        if marker:
            layer = model.layers[int(before[-1])]
            first = dist.get_rank(layer.deepspeed_moe.ep_group) * layer.num_local_experts
            name = f"{before}{marker}{first + int(after[0])}{after[1:]}"
        state[name] = tensor
    return state


def convert_to_universal(run):
    """Runs DeepSpeed's own converter on the run's latest checkpoint. Returns the new folder."""
    from deepspeed.checkpoint import ds_to_universal

    tag = (run / "latest").read_text()
    arguments = ["--input_folder", run / tag, "--output_folder", run / f"{tag}_universal"]
    arguments += ["--num_extract_workers", 1, "--num_merge_workers", 1, "--inject_missing_state"]
    original, sys.argv = sys.argv, ["ds_to_universal", *map(str, arguments)]
    try:
        ds_to_universal.main(ds_to_universal.parse_arguments())
    finally:
        sys.argv = original
    return run / f"{tag}_universal"
