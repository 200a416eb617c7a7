"""Lightning's real Trainer. The expected values come from an unbroken run with stock checkpoints."""

import pickle
from argparse import Namespace
from pathlib import Path

import lightning
import pytest
import torch
import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torchmetrics
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loops import _FitLoop
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import shardfmt as sf
from shardfmt.integrations.lightning import CheckpointIO, ModelParallelStrategy, load_from_checkpoint
from tests.integrations.runs import (
    assert_bit_equal,
    in_memory,
    kill_before_commit,
    launcher_environment,
    names_in,
    only,
)
from tests.ranks import DEAD, run_ranks

EPOCHS = 4
DATA = torch.randn(12, 5, generator=torch.Generator().manual_seed(1))
# The number of ranks, and for a sharded model its tp.
SETUPS = {"one device": (1, None), "DDP": (2, None), "FSDP2 and TP": (4, 2)}


class Model(lightning.LightningModule):
    def __init__(self, width=12, settings=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3))
        self.states = {}

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is not None and not hasattr(self.net, "reshard"):
            if mesh["tensor_parallel"].size() > 1:
                plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
                parallelize_module(self.net, mesh["tensor_parallel"], plan)
            fully_shard(self.net, mesh=mesh["data_parallel"])

    def configure_optimizers(self):
        groups = [{"params": self.net[2].parameters(), "lr": 0.02}, {"params": self.net[0].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)  # not synced, so each rank's ModelCheckpoint has its own scores
        return loss

    def test_step(self, batch, index):
        self.states["test"] = in_memory(self)

    def on_train_epoch_start(self):
        self.states[self.current_epoch] = in_memory(self, *self.trainer.optimizers)

    def on_train_end(self):
        self.states["end"] = in_memory(self, *self.trainer.optimizers)


def make_trainer(ours, setup, folder, asynchronous=False, epochs=EPOCHS, **saving):
    launcher_environment()
    ranks, tp = setup
    plugins = [TorchElasticEnvironment()] if ranks > 1 or tp else []
    strategy = "ddp" if ranks > 1 else "auto"
    if tp and ours:
        strategy = ModelParallelStrategy(ranks // tp, tp, asynchronous=asynchronous)
    elif tp:
        strategy = strategies.ModelParallelStrategy(ranks // tp, tp)
    elif ours:
        plugins.append(CheckpointIO(asynchronous=asynchronous))
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy,
        plugins=plugins,
        callbacks=ModelCheckpoint(str(folder), filename="{epoch}", **saving),
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def loader():
    return DataLoader(DATA, batch_size=2)


def train(ours, setup, folder, resume=None, killed_at=None, make_model=Model, **options):
    def on_rank(rank):
        if killed_at:
            kill_before_commit(killed_at)
        model = make_model()
        make_trainer(ours, setup, folder, **options).fit(model, loader(), ckpt_path=resume)
        return model.states

    return run_ranks(setup[0], on_rank, may_die=bool(killed_at))[0]


@pytest.fixture(scope="module", params=SETUPS)
def setup(request):
    return SETUPS[request.param]


@pytest.fixture(scope="module")
def unbroken(setup, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, train(False, setup, folder, save_top_k=-1)


@pytest.fixture(scope="module")
def killed(setup, tmp_path_factory):
    """A run that keeps one checkpoint, and died while it saved its third epoch."""
    folder = tmp_path_factory.mktemp("killed")
    assert train(True, setup, folder, killed_at="epoch=2.ckpt.saving", asynchronous=True) == DEAD
    assert names_in(folder) == ["epoch=1.ckpt", "epoch=2.ckpt.saving"]
    return folder / "epoch=1.ckpt"


def test_a_killed_run_resumes_bit_equal(setup, unbroken, killed, tmp_path):
    states = train(True, setup, tmp_path, resume=killed, asynchronous=True)
    assert list(states) == [2, 3, "end"]
    assert_bit_equal(states["end"], unbroken[1]["end"])
    assert names_in(tmp_path) == ["epoch=3.ckpt"]


@pytest.mark.parametrize("other", [(3, None), (3, 1)], ids=["DDP", "FSDP2"])
def test_other_ranks_load_every_weight_and_moment(unbroken, killed, tmp_path, other):
    assert_bit_equal(train(True, other, tmp_path, resume=killed)[2], unbroken[1][2])


def test_it_takes_over_the_last_checkpoint_of_stock_lightning(setup, unbroken, tmp_path):
    train(False, setup, tmp_path, epochs=2, save_last=True)
    states = train(True, setup, tmp_path, resume="last", save_last=True, asynchronous=True)
    assert_bit_equal(states["end"], unbroken[1]["end"])
    assert names_in(tmp_path) == ["epoch=3.ckpt", "last.ckpt"]
    assert names_in(tmp_path / "last.ckpt")[1:] == ["manifest.json"]
    assert sf.open(tmp_path / "last.ckpt").values["epoch"] == 3


def test_load_from_checkpoint_builds_the_module(unbroken, killed):
    model = load_from_checkpoint(Model, killed, settings="new")
    assert model.hparams == {"width": 12, "settings": "new"}
    assert_bit_equal(in_memory(model), only("model/", unbroken[1][2]))


def test_the_best_checkpoint_of_an_unsynced_metric_is_tested(setup, tmp_path):
    def on_rank(rank):
        model = Model()
        trainer = make_trainer(True, setup, tmp_path, asynchronous=True, monitor="loss", mode="max")
        trainer.fit(model, loader())
        trainer.test(model, loader(), ckpt_path="best", verbose=False)
        return model.states

    states = run_ranks(setup[0], on_rank)[0]
    assert names_in(tmp_path) == ["epoch=0.ckpt"]
    assert_bit_equal(states["test"], only("model/", states[1]))


def test_a_run_lives_in_a_bucket(bucket, setup, unbroken):
    train(True, setup, bucket, epochs=2, asynchronous=True)
    states = train(True, setup, bucket, resume=f"{bucket}/epoch=1.ckpt")
    assert_bit_equal(states["end"], unbroken[1]["end"])
    with pytest.raises(sf.NotFoundError):
        sf.open(f"{bucket}/epoch=0.ckpt")


@pytest.mark.parametrize("save_last", [True, "link"])
def test_the_last_checkpoint_is_whole_after_a_kill(tmp_path, save_last):
    setup, options = (1, None), {"save_last": save_last, "asynchronous": True}
    expected = train(False, setup, tmp_path / "stock")
    assert train(True, setup, tmp_path / "run", killed_at="epoch=2.ckpt.saving", **options) == DEAD
    assert (tmp_path / "run/last.ckpt").is_symlink() == (save_last == "link")
    states = train(True, setup, tmp_path / "run", resume="last", **options)
    assert list(states) == [2, 3, "end"]
    assert_bit_equal(states["end"], expected["end"])
    assert not list(tmp_path.glob("run/*.saving"))


def test_every_rank_can_read_a_checkpoint_once_fit_is_over(tmp_path, slow_saves):
    class Watching(Model):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / "by hand.ckpt")
            assert not (tmp_path / "by hand.ckpt").exists()  # within `fit` it stays in the background

    class Exporting(lightning.Callback):
        def on_train_end(self, trainer, module):
            assert names_in(tmp_path) == ["by hand.ckpt", "epoch=0.ckpt"]

    def on_rank(rank):
        model, trainer = Watching(), make_trainer(True, (2, None), tmp_path, True, epochs=1)
        trainer.callbacks.append(Exporting())
        trainer.fit(model, loader())
        trainer.save_checkpoint(tmp_path / "final/model.ckpt")
        assert_bit_equal(
            in_memory(load_from_checkpoint(Model, tmp_path / "final/model.ckpt")), in_memory(model)
        )

    run_ranks(2, on_rank)


def test_lightning_is_wrapped_only_for_saves_in_the_background():
    def methods():
        return ModelCheckpoint.file_exists, _FitLoop.on_run_end, lightning.Trainer.save_checkpoint

    def unwrapped():
        return [not hasattr(method, "__wrapped__") for method in methods()]

    def build(rank):
        CheckpointIO(), ModelParallelStrategy()
        assert all(unwrapped())
        plugin, first = CheckpointIO(asynchronous=True), methods()
        CheckpointIO(asynchronous=True)
        assert not any(unwrapped()) and methods() == first
        return pickle.dumps(plugin)

    def as_a_spawned_rank(rank, plugin):
        pickle.loads(plugin)
        assert not any(unwrapped())

    run_ranks(1, as_a_spawned_rank, run_ranks(1, build)[0])


def test_the_tuner_finds_its_checkpoint_on_every_rank(tmp_path, slow_saves):
    def on_rank(rank, ours):
        model, trainer = Model(), make_trainer(ours, (2, None), tmp_path / str(ours), True, epochs=1)
        trainer._default_root_dir = str(tmp_path)
        trainer.callbacks.append(LearningRateFinder(num_training_steps=2, update_attr=False))
        trainer.fit(model, loader())
        return model.states["end"]

    assert_bit_equal(run_ranks(2, on_rank, True)[0], run_ranks(2, on_rank, False)[0])


def test_a_save_for_slurm_blocks_in_a_bucket_too(bucket, slow_saves):
    plugin = CheckpointIO(asynchronous=True)
    plugin.save_checkpoint({"epoch": 1}, f"{bucket}/hpc_ckpt_1.ckpt")
    assert plugin._saver.in_background is None
    assert sf.open(f"{bucket}/hpc_ckpt_1.ckpt").values["epoch"] == 1


def test_a_metric_that_differs_between_ranks_does_not_stop_a_sharded_save(tmp_path):
    class Measuring(Model):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()
            self.total.persistent(True)

        def on_train_epoch_end(self):
            self.total.update(1.0 + self.global_rank)

    train(True, (2, 1), tmp_path, epochs=1, make_model=Measuring)
    assert sf.open(tmp_path / "epoch=0.ckpt").read("state_dict/total.sum_value").item() in (1, 2)


def test_a_name_is_taken_while_its_save_is_still_running(tmp_path, slow_saves):
    """Two callbacks choose the same name. The one that keeps the latest must not delete the best."""

    def on_rank(rank, ours):
        folder = tmp_path / str(ours)
        trainer = make_trainer(ours, (1, None), folder, True, epochs=2, monitor="loss", mode="max")
        trainer.callbacks.append(ModelCheckpoint(folder, filename="{epoch}"))
        trainer.fit(Model(), loader())
        return names_in(folder)

    assert run_ranks(1, on_rank, True) == run_ranks(1, on_rank, False) == [["epoch=0.ckpt", "epoch=1.ckpt"]]


def test_a_requeued_job_passes_over_a_save_that_was_killed(tmp_path):
    def save_twice(rank):
        model, trainer = Model(), make_trainer(True, (1, None), tmp_path / "run", epochs=1)
        trainer.fit(model, loader())
        trainer.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
        kill_before_commit("hpc_2.ckpt.saving")
        trainer.save_checkpoint(tmp_path / "hpc_ckpt_2.ckpt")

    def resume(rank):
        model, trainer = Model(), make_trainer(True, (1, None), tmp_path / "run", epochs=2)
        trainer._default_root_dir = str(tmp_path)
        trainer.fit(model, loader(), ckpt_path="hpc")
        return list(model.states)

    assert run_ranks(1, save_twice, may_die=True) == [DEAD]
    assert run_ranks(1, resume) == [[1, "end"]]


class Configured(Model):
    def __init__(self, config):
        super().__init__(config.width)
        self.hparams.clear()
        self.save_hyperparameters(config)


def test_an_omegaconf_as_the_hyperparameters_comes_back(tmp_path):
    config = OmegaConf.create({"width": 6, "head": {"width": "${width}"}})
    train(True, (1, None), tmp_path, epochs=1, make_model=lambda: Configured(config))
    model = load_from_checkpoint(Configured, tmp_path / "epoch=0.ckpt")
    assert model.net[0].out_features == model.hparams.head.width == 6


@pytest.mark.parametrize(
    "settings",
    [OmegaConf.create({"a": [1]}), Namespace(a=1), {"a": (Path("b"), torch.float16)}],
    ids=["OmegaConf", "Namespace", "dict"],
)
def test_a_hyperparameter_comes_back_as_its_own_type(tmp_path, settings):
    train(True, (1, None), tmp_path, epochs=1, make_model=lambda: Model(settings=settings))
    loaded = load_from_checkpoint(Model, tmp_path / "epoch=0.ckpt").hparams.settings
    assert (loaded, type(loaded)) == (settings, type(settings))


def test_a_hyperparameter_that_is_code_is_asked_for(tmp_path):
    train(True, (1, None), tmp_path, epochs=1, make_model=lambda: Model(settings=nn.GELU))
    with pytest.raises(sf.UsageError, match="lacks the hyperparameters settings"):
        load_from_checkpoint(Model, tmp_path / "epoch=0.ckpt")
    assert (
        load_from_checkpoint(Model, tmp_path / "epoch=0.ckpt", settings=nn.GELU).hparams.settings is nn.GELU
    )


def test_a_hook_may_edit_the_sharded_checkpoint(tmp_path):
    class Slim(Model):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(3, 3).requires_grad_(False)
            self.strict_loading = False

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["teacher.weight"]
            checkpoint["note"] = {3: "three"}

        def on_load_checkpoint(self, checkpoint):
            assert checkpoint["note"] == {3: "three"}

    first = train(True, (2, 1), tmp_path, epochs=1, make_model=Slim)
    assert "state_dict/teacher.weight" not in sf.open(tmp_path / "epoch=0.ckpt").tensors
    second = train(True, (2, 1), tmp_path, resume=tmp_path / "epoch=0.ckpt", make_model=Slim)
    assert_bit_equal(second[1], first["end"])


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(sf.UsageError, match="save_distributed_checkpoint"):
        ModelParallelStrategy(save_distributed_checkpoint=False)
    with pytest.raises(sf.UsageError, match="storage_options"):
        CheckpointIO().save_checkpoint({}, tmp_path, storage_options={})
    with pytest.raises(sf.NotFoundError):
        load_from_checkpoint(Model, tmp_path / "absent.ckpt")
