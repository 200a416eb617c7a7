import importlib.util
import os
import sys
from types import SimpleNamespace

import pytest

from tests.peers.state.differential import OUTCOMES

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiling hundreds of optimizers would take hours

# timm's models need torchvision, which has no build for this torch. Its optimizers do without both.
sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
sys.modules["timm.models"] = SimpleNamespace(group_parameters=None)


def pytest_terminal_summary(terminalreporter):
    """Show how many cases of each library took part in the comparison."""
    for (library, outcome), names in sorted(OUTCOMES.items()):
        listed = f": {', '.join(names)}" if not outcome.startswith("exact") else ""
        terminalreporter.write_line(f"{library}, {len(names)} {outcome}{listed}")


@pytest.fixture(autouse=True)
def quiet(recwarn):
    """The libraries warn of many things that have nothing to do with checkpoints."""
