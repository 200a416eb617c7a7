"""Every optimizer of torch, timm, pytorch_optimizer and heavyball, and every scheduler of torch and timm."""

import inspect
from contextlib import suppress
from functools import partial

import heavyball
import pytest
import pytorch_optimizer
import timm.optim
import timm.scheduler
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.peers.state.differential import compare

heavyball.utils.compile_mode = None

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def network(dtype, matrices_only=False):
    return nn.Sequential(
        nn.Linear(6, 8, bias=not matrices_only), nn.Tanh(), nn.Linear(8, 4, bias=not matrices_only)
    ).to(dtype)


def train_step(state):
    model, optimizer = state["model"], state["optimizer"]
    inputs = torch.randn(5, 6).to(model[0].weight.dtype)
    needs_graph = any(word in type(optimizer).__name__.lower() for word in ("hessian", "sophia"))

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = model(inputs).float().square().mean()
        loss.backward(create_graph=needs_graph)
        if isinstance(optimizer, torch.optim.SparseAdam):
            for weight in model.parameters():
                weight.grad = weight.grad.to_sparse()
        return loss

    if hasattr(optimizer, "fused_backward"):  # LOMO steps within the backward pass
        optimizer.fused_backward(model(inputs).float().square().mean(), 0.01)
        return
    with suppress(AttributeError):
        optimizer.train()  # schedule-free optimizers have modes
    loss = closure()
    optimizer.step(closure)
    if isinstance(scheduler := state.get("scheduler"), lr_scheduler.ReduceLROnPlateau):
        scheduler.step(loss.item())
    elif isinstance(scheduler, lr_scheduler.LRScheduler):
        scheduler.step()
    elif scheduler is not None:
        optimizer.param_groups[0]["epoch"] = optimizer.param_groups[0].get("epoch", 0) + 1
        scheduler.step(optimizer.param_groups[0]["epoch"], loss.item())


def trainer(make_optimizer, dtype, matrices_only=False):
    def build():
        model = network(dtype, matrices_only)
        return {"model": model, "optimizer": make_optimizer(model)}

    return build


def classes_of(module, base):
    found = {
        name: each for name, each in vars(module).items() if inspect.isclass(each) and issubclass(each, base)
    }
    return {name: each for name, each in sorted(found.items()) if each is not base and name[0] != "_"}


TORCH = classes_of(torch.optim, torch.optim.Optimizer)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TORCH)
def test_torch(tmp_path, name, dtype):
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(name, {})
    build = trainer(lambda model: TORCH[name](model.parameters(), **options), DTYPES[dtype], name == "Muon")
    compare(f"torch {dtype}", name, build, train_step, tmp_path)


TIMM = [*timm.optim.list_optimizers(exclude_filters=["bnb*", "fused*"]), "lookahead_adamw"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TIMM)
def test_timm(tmp_path, name, dtype):
    build = trainer(partial(timm.optim.create_optimizer_v2, opt=name, lr=0.01), DTYPES[dtype])
    compare(f"timm {dtype}", name, build, train_step, tmp_path)


def pytorch_optimizer_named(name, model):
    if name in WRAPPERS:
        return WRAPPERS[name](model)
    return pytorch_optimizer.create_optimizer(model, name, lr=0.01, **OPTIONS.get(name, {}))


def around_adamw(kind, **options):
    return lambda model: kind(torch.optim.AdamW(model.parameters(), lr=0.01), **options)


WRAPPERS = {
    "Lookahead": around_adamw(pytorch_optimizer.Lookahead, k=2),
    "OrthoGrad": around_adamw(pytorch_optimizer.OrthoGrad),
    "ScheduleFreeWrapper": around_adamw(pytorch_optimizer.ScheduleFreeWrapper),
    "TRAC": around_adamw(pytorch_optimizer.TRAC),
    "SAM": lambda model: pytorch_optimizer.SAM(model.parameters(), torch.optim.AdamW, lr=0.01),
}
OPTIONS = {"ranger21": {"num_iterations": 20}, "adashift": {"keep_num": 2}, "bsam": {"num_data": 5}}
PYTORCH_OPTIMIZER = [*pytorch_optimizer.get_supported_optimizers(), *WRAPPERS]
NEED_RANKS = ("demo", "distributedmuon")
PYTORCH_OPTIMIZER_CANNOT_RUN = {"fp32": NEED_RANKS, "bf16": (*NEED_RANKS, "lorarite", "TRAC")}
PYTORCH_OPTIMIZER_REFUSED = {"conda": "GaLoreProjector", "scalableshampoo": "PreConditioner"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PYTORCH_OPTIMIZER)
def test_pytorch_optimizer(tmp_path, name, dtype):
    build = trainer(partial(pytorch_optimizer_named, name), DTYPES[dtype], name == "spectralsphere")
    cannot_run = PYTORCH_OPTIMIZER_CANNOT_RUN[dtype]
    compare(
        f"pytorch_optimizer {dtype}", name, build, train_step, tmp_path, cannot_run, PYTORCH_OPTIMIZER_REFUSED
    )


HEAVYBALL = {
    name: each for name, each in classes_of(heavyball, torch.optim.Optimizer).items() if "Base" not in name
}
HEAVYBALL_WRAPPERS = {
    "SAMWrapper": lambda model: heavyball.SAMWrapper(model.parameters(), heavyball.AdamW),
    "SplitOpt": lambda model: heavyball.SplitOpt(
        [
            {"params": list(model[0].parameters()), "optimizer": heavyball.AdamW},
            {"params": list(model[2].parameters()), "optimizer": heavyball.SOAP},
        ]
    ),
}
HEAVYBALL_CANNOT_RUN = {"fp32": (), "bf16": ("PSGDPRO", "QSGD")}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", HEAVYBALL)
def test_heavyball(tmp_path, name, dtype):
    make = HEAVYBALL_WRAPPERS.get(name, lambda model: HEAVYBALL[name](model.parameters(), lr=0.01))
    build = trainer(make, DTYPES[dtype], matrices_only=True)
    compare(
        f"heavyball {dtype}",
        name,
        build,
        train_step,
        tmp_path,
        HEAVYBALL_CANNOT_RUN[dtype],
    )


def two_schedulers(optimizer):
    return [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "ChainedScheduler": lambda optimizer: lr_scheduler.ChainedScheduler(two_schedulers(optimizer)),
    "ConstantLR": lr_scheduler.ConstantLR,
    "CosineAnnealingLR": partial(lr_scheduler.CosineAnnealingLR, T_max=8),
    "CosineAnnealingWarmRestarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "CyclicLR": partial(lr_scheduler.CyclicLR, base_lr=[0.01, 0.02], max_lr=[0.1, 0.2], step_size_up=2),
    "ExponentialLR": partial(lr_scheduler.ExponentialLR, gamma=0.9),
    "LambdaLR": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.9**step),
    "LinearLR": lr_scheduler.LinearLR,
    "MultiStepLR": partial(lr_scheduler.MultiStepLR, milestones=[2, 5]),
    "MultiplicativeLR": partial(lr_scheduler.MultiplicativeLR, lr_lambda=lambda step: 0.9),
    "OneCycleLR": partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.2], total_steps=12),
    "PolynomialLR": partial(lr_scheduler.PolynomialLR, total_iters=12),
    "ReduceLROnPlateau": partial(lr_scheduler.ReduceLROnPlateau, patience=1, threshold=0.9),
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(optimizer, two_schedulers(optimizer), [4]),
    "StepLR": partial(lr_scheduler.StepLR, step_size=2),
    "SWALR": partial(torch.optim.swa_utils.SWALR, swa_lr=0.005),
    "timm cosine": partial(timm.scheduler.CosineLRScheduler, t_initial=8, warmup_t=4),
    "timm plateau": partial(timm.scheduler.PlateauLRScheduler, patience_t=1, threshold=0.9),
    "timm step": partial(timm.scheduler.StepLRScheduler, decay_t=2, decay_rate=0.5),
}


def test_no_scheduler_of_torch_is_left_out():
    assert classes_of(lr_scheduler, lr_scheduler.LRScheduler).keys() <= SCHEDULERS.keys()


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(tmp_path, name):
    def build():
        model = network(torch.float32)
        groups = [
            {"params": model[0].parameters(), "lr": 0.01},
            {"params": model[2].parameters(), "lr": 0.03},
        ]
        optimizer = torch.optim.AdamW(groups)
        return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS[name](optimizer)}

    compare("schedulers", name, build, train_step, tmp_path)
