"""torchtitan's real manager, containers and data loader.

The expected values come from a run with its stock manager. Its own models need a newer torch, so the model
and the loop are ours.
"""

import shutil
from dataclasses import dataclass

import numpy
import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import (
    Collator,
    ConcatThenSplitPackingConfig,
    GrainDataLoader,
    SingleDatasetConfig,
    TextSequence,
)
from torchtitan.components.optim import EMA, LRSchedulersContainer, OptimizersContainer
from torchtitan.components.optim.optimizer import Adam, AdamW

import shardfmt as sf
from shardfmt.integrations.torchtitan import Checkpointer
from tests.integrations.runs import assert_bit_equal, in_memory, kill_before_commit, names_in, only, whole
from tests.ranks import DEAD, run_ranks

STEPS = 7


@dataclass(frozen=True)
class Sizes:
    dp: int = 1
    tp: int = 1
    pp: int = 1


class Stage(nn.Module):
    """Some of the two layers, under their names in the whole model."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleDict()
        for number in layers:
            torch.manual_seed(number)
            self.layers[str(number)] = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 7))

    def forward(self, batch):
        # No layer feeds the next, so stages can train with no pipeline schedule.
        return sum(layer(batch).square().mean() for layer in self.layers.values())


class Documents:
    """A source of token sequences of uneven lengths, so that packing splits them across steps."""

    def build(self):
        rows = [numpy.arange(number, 2 * number + 5) for number in range(24)]
        return [TextSequence(input_ids=row, labels=row + 1) for row in rows]


class Rows(Collator):
    @dataclass(kw_only=True, slots=True)
    class Config(Collator.Config):
        pass

    def __init__(self, config, *, context):
        pass

    def __call__(self, rows):
        return torch.tensor(rows[0].input_ids).view(4, 7).float().sin()


def make_loader(dp_mesh):
    dataset = ConcatThenSplitPackingConfig(dataset=SingleDatasetConfig(source=Documents()))
    return GrainDataLoader.Config(dataset=dataset, collator=Rows.Config()).build(
        dp_world_size=dp_mesh.size(),
        dp_rank=dp_mesh.get_local_rank(),
        tokenizer=None,
        max_context_length=28,
        num_tokens_per_microbatch=28,
    )


class Job:
    """Builds and steps what torchtitan's trainer does."""

    def __init__(self, kind, sizes, folder, **settings):
        mesh = init_device_mesh("cpu", (sizes.pp, sizes.dp, sizes.tp), mesh_dim_names=("pp", "dp", "tp"))
        self.model = Stage([0, 1] if sizes.pp == 1 else [mesh.get_local_rank("pp")])
        for layer in self.model.layers.values():
            if sizes.tp > 1:
                parallelize_module(layer, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if sizes.dp > 1:
            fully_shard(self.model, mesh=mesh["dp"])
        optimizers = [Adam.Config(pattern="bias", fused=False), AdamW.Config(pattern=".", fused=False)]
        self.optimizers = OptimizersContainer.Config(optimizers=optimizers).build(model_parts=[self.model])
        schedule = LRSchedulersContainer.Config(warmup_steps=3)
        self.schedulers = schedule.build(optimizers=self.optimizers, training_steps=STEPS + 3)
        self.ema = EMA.Config(decays=[0.9]).build(model_parts=[self.model])
        self.loader = make_loader(mesh["dp"])
        self.step = self.tokens = 0
        config = kind.Config(
            **{"folder": str(folder), "interval": 2, "last_save_model_only": False, **settings}
        )
        self.manager = config.build(
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=self.ema,
            extra_states={"dataloader": self.loader, "train_state": self},
            sd_adapter=None,
        )
        self.manager.load(config.load_step)

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": self.tokens}

    def load_state_dict(self, state):
        self.step, self.tokens = state["step"], state["ntokens_seen"]

    def held(self):
        averages = self.ema.state_dict().items()
        ema = {f"ema/{name}": whole(value) for name, value in averages if torch.is_tensor(value)}
        return {**in_memory(self.model, *self.optimizers), **ema}

    def run(self):
        states = {self.step: self.held()}
        while self.step < STEPS:
            self.step += 1
            self.tokens += 10 + dist.get_rank()
            self.optimizers.zero_grad()
            self.model(next(iter(self.loader))).backward()
            self.manager.maybe_wait_for_staging()
            self.optimizers.step()
            self.schedulers.step()
            self.ema.step(self.step)
            states[self.step] = self.held()
            self.manager.save(self.step, last_step=self.step == STEPS)
        self.manager.close()
        self.loader.close()
        return states


def train(kind, sizes, folder, killed_at=None, **settings):
    """The state at every step, joined over the stages."""

    def on_rank(rank):
        if killed_at:
            kill_before_commit(killed_at)
        return Job(kind, sizes, folder, **settings).run()

    ranks = run_ranks(sizes.dp * sizes.tp * sizes.pp, on_rank, may_die=bool(killed_at))
    if DEAD in ranks:
        return DEAD
    return {step: {**ranks[0][step], **ranks[-1][step]} for step in ranks[0]}


SAVED = Sizes(dp=2, tp=2)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, train(CheckpointManager, SAVED, folder)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run that died while it saved step 6."""
    folder = tmp_path_factory.mktemp("killed")
    assert train(Checkpointer, SAVED, folder, killed_at="step-6", async_mode="async") == DEAD
    assert names_in(folder) == ["step-2", "step-4", "step-6"]
    return folder


@pytest.mark.parametrize("mode", ["disabled", "async_with_pinned_mem"])
def test_a_killed_run_resumes_bit_equal(unbroken, killed, tmp_path, mode):
    folder = shutil.copytree(killed, tmp_path / "run")
    states = train(Checkpointer, SAVED, folder, async_mode=mode, keep_latest_k=3)
    assert list(states) == [4, 5, 6, 7]
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])
    assert names_in(folder) == ["step-4", "step-6", "step-7"]
    assert len(list(folder.glob("step-6/data-*"))) == 1


@pytest.mark.parametrize("sizes", [Sizes(), Sizes(dp=3), Sizes(pp=2, tp=2)], ids=str)
def test_another_mesh_loads_every_weight_and_moment(unbroken, killed, sizes):
    states = train(Checkpointer, sizes, killed, exclude_from_loading=["dataloader"], load_only=True)
    assert_bit_equal(states[4], unbroken[1][4])


def test_stages_save_one_model(tmp_path):
    staged = train(Checkpointer, Sizes(pp=2), tmp_path)
    assert_bit_equal(train(Checkpointer, Sizes(), tmp_path, load_step=4, load_only=True)[4], staged[4])


def test_it_takes_over_from_dcp_and_replaces_its_steps(unbroken, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    states = train(Checkpointer, SAVED, folder, load_step=4, async_mode="async")
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])
    assert [sf.open(folder / f"step-{step}").format for step in (4, 6, 7)] == ["dcp", "shardfmt", "shardfmt"]
    assert not list(folder.glob("step-[67]/*.distcp"))
    assert b"shardfmt" in (folder / "step-6/.metadata").read_bytes()


def test_the_stock_loader_stops_and_says_why(killed):
    def on_rank(rank):
        with pytest.raises(CheckpointException) as caught:
            Job(CheckpointManager, Sizes(), killed)
        return str(caught.value)

    assert "This is a shardfmt checkpoint" in run_ranks(1, on_rank)[0]


def test_the_stock_clean_up_keeps_our_steps(unbroken, killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "run")
    shutil.copytree(unbroken[0] / "step-6", folder / "step-5")
    train(CheckpointManager, SAVED, folder, load_step=5, keep_latest_k=10)
    for step in (2, 4):
        assert sf.verify(folder / f"step-{step}").format == "shardfmt"


def test_the_stock_manager_resumes_from_a_step_that_is_converted_back(unbroken, killed, tmp_path):
    sf.reshard(killed / "step-4", tmp_path / "step-4", format="dcp")
    assert_bit_equal(train(CheckpointManager, SAVED, tmp_path)[STEPS], unbroken[1][STEPS])


def test_a_run_folder_opens_as_its_last_finished_step(killed):
    assert sf.open(killed).path == str(killed / "step-4")


def test_a_run_starts_from_the_exported_weights_of_another(tmp_path):
    first = train(
        Checkpointer, Sizes(dp=2), tmp_path / "a", last_save_model_only=True, export_dtype="bfloat16"
    )
    second = train(Checkpointer, Sizes(), tmp_path / "b", initial_load_path=str(tmp_path / "a/step-7"))
    rounded = {name: weight.bfloat16().float() for name, weight in only("model/", first[STEPS]).items()}
    assert_bit_equal(only("model/", second[0]), rounded)


def test_a_run_lives_in_a_bucket(bucket):
    sizes = Sizes(dp=2)
    first = train(Checkpointer, sizes, bucket, async_mode="async", keep_latest_k=2)
    second = train(Checkpointer, sizes, bucket, load_step=6, keep_latest_k=2)
    assert_bit_equal(second[STEPS], first[STEPS])
    assert list(train(Checkpointer, sizes, bucket)) == [STEPS]
    with pytest.raises(sf.NotFoundError):
        sf.open(f"{bucket}/step-4")
