import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # ranks are forked, and a fork breaks a running OpenMP pool

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def samples():
    """A folder of checkpoints written by real nanotron and real DCP, each with its expected tensors."""
    folder = os.environ.get("SHARDFMT_SAMPLES")
    if not folder:
        pytest.skip("set SHARDFMT_SAMPLES to a folder of checkpoints written by nanotron and DCP")
    return Path(folder)
