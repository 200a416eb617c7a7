"""The package works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
PROGRAM = """
import sys, torch, shardfmt as sf
assert sf.__file__.startswith(sys.argv[1]) and all(getattr(sf, name) for name in sf.__all__)
sf.save({"w": torch.ones(2)}, "saved")
"""


def test_an_installed_copy_saves_and_verifies(tmp_path):
    """pip clones the repository, builds a wheel and installs that."""
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "shardfmt", project / "shardfmt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the package"]):
        subprocess.run([*git, *command], check=True)
    requirement = f"git+{project.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement], check=True)
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    subprocess.run([sys.executable, "-c", PROGRAM, site], check=True, **outside)
    assert b"every checksum holds" in subprocess.check_output(
        [site / "bin/shardfmt", "verify", "saved"], **outside
    )
    assert (site / "shardfmt/py.typed").exists()
