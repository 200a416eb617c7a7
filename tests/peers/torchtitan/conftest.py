"""Lets torchtitan's data loader import without the data sets, chat templates and models that no test uses."""

import sys
from unittest import mock

from tests.integrations.runs import cheap_forks  # noqa: F401

for name in (
    "datasets",
    "datasets.distributed",
    "renderers",
    "renderers.configs",
    "torchtitan.models.deepseek_v3.mtp",
):
    sys.modules[name] = mock.MagicMock()
