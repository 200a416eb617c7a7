"""Folders that torchtitan's two checkpoint back ends have written, and DCP folders of torchao's tensors."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_checkpointing.metadata_manager import DefaultMetadataManager
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.optim import AdamW8bit
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.checkpointer.torch_checkpointing import _default_backend_config, _sync_save_config
from torchtitan.components.optim import LRSchedulersContainer, OptimizersContainer
from torchtitan.components.optim.optimizer import AdamW

import shardfmt as sf
from tests.peers.folders.live import assert_same_state, converted, live_state, network, step
from tests.ranks import run_ranks
from tests.tensors import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def gather_on_cpu(self, data, *args, **kwargs):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, data)
    return dict(enumerate(gathered))


def train(rank, root):
    DefaultMetadataManager._all_gather_pickled_data = gather_on_cpu  # its own needs CUDA
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    config = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".", fused=False)])
    optimizers = config.build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=1).build(optimizers=optimizers, training_steps=20)
    manager = CheckpointManager.Config(folder=str(root / "dcp" / "checkpoint"), interval=1).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states={},
        sd_adapter=None,
    )
    storage = LocalFileSystemStorageConfig(use_direct_io=False)
    backend = _default_backend_config(_sync_save_config(), storage_config=storage).build()
    for number in (9, 10):
        step(model, optimizers)
        manager.save(number)
        state = {"model": model.state_dict(), "optimizer": optimizers.state_dict()}
        backend.save(str(root / "rank files" / f"step-{number}"), state)
    manager.close()
    backend.close()
    return live_state(model, *optimizers)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("torchtitan")
    return root, run_ranks(2, train, root)[0]


@pytest.mark.parametrize(("backend", "prefix"), [("dcp", ""), ("rank files", "model/")])
def test_a_run(runs, tmp_path, backend, prefix):
    root, expected = runs
    for path in converted(root / backend, tmp_path):
        checkpoint = sf.open(path)
        for name, tensor in expected.items():
            stored = f"optimizer/state.{name.replace(':', '.')}" if ":" in name else prefix + name
            assert_same(checkpoint.read(stored), tensor, name)
    sf.export(root / backend, tmp_path / "weights.safetensors", format="safetensors")
    weights = {name: tensor for name, tensor in expected.items() if ":" not in name}
    assert_same_state(load_file(tmp_path / "weights.safetensors"), weights)


def test_float8_weights_are_read_and_8_bit_moments_are_named(tmp_path):
    plain = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False))
    weight = plain[0].weight.detach().clone()
    optimizer = AdamW8bit(plain.parameters())
    moment = optimizer._new_buffer(plain[0].weight, signed=True)
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = convert_to_float8_training(plain, config=config)
    assert type(model.state_dict()["0.weight"]) is not torch.Tensor
    dcp.save({"model": model.state_dict(), "moment": moment}, checkpoint_id=tmp_path / "dcp")
    assert "OptimState8bit" in str(sf.verify(tmp_path / "dcp").notices)
    with pytest.raises(sf.UnsupportedError, match="OptimState8bit"):
        sf.open(tmp_path / "dcp").read("moment")
    for path in converted(tmp_path / "dcp", tmp_path):
        assert_same(sf.open(path).read("model/0.weight"), weight)
