import gc
import os
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.buckets import forked
from tools.s3_server import find_weed, s3_server

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Any optimizer step would start CUDA, after which no rank can be forked. Only `make gpu` sees the GPUs.
if not os.environ.get("SHARDFMT_GPU_TESTS"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("OMP_NUM_THREADS", "1")  # ranks are forked, and a fork breaks a running OpenMP pool
# A forked rank must not collect its parent's garbage: the destructor of a store or a process group waits for
# threads that the child does not have.
os.register_at_fork(after_in_child=gc.freeze)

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


@pytest.fixture(scope="session")
def s3():
    """A real S3 server on loopback. Tests use it through `bucket`."""
    pytest.importorskip("obstore")
    if find_weed() is None:
        pytest.skip("needs an S3 server: put SeaweedFS's `weed` on the PATH, or name it in SHARDFMT_WEED")
    with s3_server() as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    """The URI of an empty folder on that server, with dummy credentials in the environment.

    The test's body runs in a forked child, which can fork ranks until it makes a request of its own.
    """
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in {**s3.environment, "SHARDFMT_RETRY_SECONDS": "20"}.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.bucket}/{uuid.uuid4().hex}"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "bucket" in pyfuncitem.fixturenames:
        pyfuncitem.obj = forked(pyfuncitem.obj)
