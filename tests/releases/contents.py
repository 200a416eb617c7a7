"""What the fixtures of release 1.0 hold, as whole tensors that come from a formula and from no checkpoint."""

import signal
from pathlib import Path

import torch

FIXTURES = Path(__file__).with_name("v1_0")
SHAPES = {"embedding": (10, 4), "qkv": (12, 4), "norm": (5,)}
MOMENTS = ("exp_avg", "exp_avg_sq")
STEP = 7
LEARNING_RATE = 0.125

CLOUD_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "GOOGLE_BASE_URL": "http://127.0.0.1:9",
    "GOOGLE_SKIP_SIGNATURE": "true",
    "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
    "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk=",
    "AZURE_STORAGE_ENDPOINT": "http://127.0.0.1:9",
}
"""Enough to make a client for each cloud. No request is ever sent."""

MANAGER_ROOTS = {
    "local": "/data/run",
    "memory": "memory://release-1.0/run",
    "s3": "s3://bucket/run",
    "gs": "gs://bucket/run",
    "az": "az://container/run",
}
MANAGER_OPTIONS = {
    "keep_last": 2,
    "keep_best": 1,
    "keep_every": 100,
    "metric": "accuracy",
    "mode": "max",
    "save_every": 5,
    "save_every_minutes": 600.0,
    "save_on_signal": [signal.SIGUSR1],
    "asynchronous": True,
    "keep_in_memory": 2,
    "copy_to": "memory://release-1.0/copies/{step}.pt",
    "copy_every": 50,
    "copy_optimizer": False,
    "copy_overwrite": True,
    "group": "self",
    "timeout": 90.0,
}


def whole(name, kind="master"):
    """A parameter's weight, master or moment. No two fp32 elements of the fixtures are equal."""
    shape = SHAPES[name]
    start = 1000 * list(SHAPES).index(name) + 100 * ("master", *MOMENTS).index(
        kind.replace("weight", "master")
    )
    values = (torch.arange(torch.Size(shape).numel()) + start).reshape(shape) / 64
    return values.bfloat16() if kind == "weight" else values


def step_weight(step, attempt=0):
    """The one tensor of a step of the run."""
    return torch.arange(4.0) + 10 * step + 1000 * attempt
