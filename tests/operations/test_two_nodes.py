"""Offline work under two torchrun launchers. They meet in files, so that nothing listens beyond loopback."""

import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import shardfmt as sf
from tests.interop.hf_models import assert_same_weights, contents, read_hf, write_hf
from tests.tensors import assert_same, random_tensor

pytestmark = pytest.mark.slow

SCRIPT = """
import os
import torch.distributed as dist
import shardfmt as sf

dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=int(os.environ["RANK"]), world_size=2)
group = dist.group.WORLD
sf.reshard("model", "tp4", tp=4, group=group)
sf.verify("tp4", group=group)
sf.export("tp4", "together", format="hf", max_file_size=3000, group=group)
assert not sf.export("wide", "wide.safetensors", format="safetensors", group=group).notices
dist.destroy_process_group()
"""


def test_two_nodes_reshard_verify_and_export_as_one_process_does(tmp_path):
    weights = write_hf(tmp_path / "model")
    wide = random_tensor((900, 1000))
    sf.save({"model": {"w": wide}}, tmp_path / "wide")
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'meeting'}"),
        *("--rdzv-id=offline", "--local-addr=127.0.0.1", "job.py"),
    ]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    launchers = [subprocess.Popen(command, cwd=tmp_path, env=environment) for _ in range(2)]
    try:
        assert [launcher.wait(120) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
            launcher.wait()
    sf.export(tmp_path / "model", tmp_path / "alone", format="hf", max_file_size=3000)
    assert_same_weights(read_hf(tmp_path / "together"), weights)
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")
    assert_same(load_file(tmp_path / "wide.safetensors")["w"], wide)
