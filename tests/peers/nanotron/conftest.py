"""Imports nanotron 0.4 on a machine with no CUDA, once for all the ranks that are forked."""

import importlib
import sys
import types
from unittest import mock

from tests.integrations.runs import cheap_forks  # noqa: F401

for name in ("", ".flash_attn_interface", ".layers.rotary", ".ops.triton.layer_norm"):
    sys.modules[f"flash_attn{name}"] = mock.MagicMock()

# Its logging and its config import each other.
sys.modules["nanotron.config.config"] = types.SimpleNamespace(LoggingArgs=None)
importlib.import_module("nanotron.logging")
del sys.modules["nanotron.config.config"]

importlib.import_module("nanotron.trainer").RotaryEmbedding.init_rotary_embeddings = lambda self: None
importlib.import_module("torch._dynamo")

# gloo's all-reduce refuses to write into a parameter.
_distributed = importlib.import_module("nanotron.distributed")
_all_reduce = _distributed.all_reduce
_distributed.all_reduce = lambda tensor, *args, **kwargs: _all_reduce(tensor.data, *args, **kwargs)
