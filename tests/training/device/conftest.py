import pytest

from shardfmt.training.device import ring
from shardfmt.training.session import release_memory
from tests.training.device.stand_in import StandIn


@pytest.fixture(params=["cuda", "xpu"])
def device(request, monkeypatch):
    """A stand-in device, with buffers so small that a small tensor goes round the ring several times."""
    monkeypatch.setattr(ring, "BUFFER_BYTES", 1024)
    yield StandIn(monkeypatch, request.param)
    release_memory("self")  # while the stand-in can still unpin it
