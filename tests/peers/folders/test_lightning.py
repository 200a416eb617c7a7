"""Checkpoints that Lightning's Trainer has written."""

import pytest
import pytorch_lightning as lightning
import torch
from lightning_fabric.plugins.environments import TorchElasticEnvironment
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import shardfmt as sf
from tests.peers.folders.live import as_if_launched, assert_same_state, converted, live_state, network
from tests.ranks import run_ranks


class Module(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(seed)

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])]

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def on_train_end(self):
        self.final = live_state(self, self.trainer.optimizers[0])


def train(rank, folder, ranks):
    as_if_launched()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(ranks, 1) if ranks > 1 else "auto",
        plugins=[TorchElasticEnvironment()],
        callbacks=ModelCheckpoint(folder / "checkpoints", every_n_epochs=2, save_top_k=-1),
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(2 * ranks, 5)))
    trainer.save_checkpoint(folder / "checkpoints" / "last.ckpt")  # later than any whose name has a step
    return module.final


@pytest.mark.parametrize("ranks", [1, 2], ids=["files", "sharded folders"])
def test_a_run(tmp_path, ranks):
    expected = run_ranks(ranks, train, tmp_path / "run", ranks)[0]
    assert sf.open(tmp_path / "run").path.endswith("last.ckpt")
    for path in converted(tmp_path / "run", tmp_path):
        module = Module(seed=1)
        (optimizer,), _ = module.configure_optimizers()
        optimizers = {"optimizer_0": optimizer} if ranks > 1 else {"optimizer_states": [optimizer]}
        sf.load({"state_dict": module, **optimizers}, path)
        assert_same_state(live_state(module, optimizer), expected)
        values = sf.open(path).values
        assert (values["global_step"], values["hyper_parameters"]) == (6, {"seed": 0})
        assert values["lr_schedulers"][0]["milestones"] == {1: 1, 5: 1}
