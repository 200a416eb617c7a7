import os

from tests.integrations.runs import cheap_forks, slow_saves  # noqa: F401

os.environ["HF_HUB_OFFLINE"] = "1"  # every model here is built on the spot
