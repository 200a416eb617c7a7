"""The real Accelerator. The expected values come from an unbroken run of the stock class."""

import shutil
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader

import shardfmt as sf
from shardfmt.integrations.accelerate import Accelerator
from tests.integrations.runs import assert_bit_equal, in_memory, kill_before_commit, names_in, only
from tests.peers.transformers.on_cpu import start_rank
from tests.peers.transformers.qlora import qlora_model
from tests.ranks import DEAD, outcome, run_ranks

STEPS = 7


class Position:
    """An object of the user's. Its loss differs between ranks, and Accelerate keeps rank 0's."""

    step = 0
    loss = None

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Job:
    def __init__(self, kind, folder, fsdp=False, limit=None, **options):
        start_rank(fsdp)
        if fsdp:
            options["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2)
        if folder is not None:
            options["project_config"] = ProjectConfiguration(
                str(folder), automatic_checkpoint_naming=True, total_limit=limit
            )
        self.accelerator = kind(cpu=True, **options)
        torch.manual_seed(0)
        self.bare = nn.Sequential(nn.Linear(5, 11), nn.Dropout(0.3), nn.Linear(11, 3))
        optimizer = torch.optim.AdamW(self.bare.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(self.bare, optimizer, scheduler)
        self.position = Position()
        self.accelerator.register_for_checkpointing(self.position)
        torch.manual_seed(self.accelerator.process_index)

    def held(self):
        return in_memory(self.bare, self.optimizer)

    def step(self):
        loss = self.model(torch.randn(4, 5)).square().mean()
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        self.position.step += 1
        self.position.loss = loss.item()


def train(kind, ranks, folder, resume=False, killed_at=None, **options):
    def on_rank(rank):
        job = Job(kind, folder, **options)
        if killed_at:
            kill_before_commit(killed_at)
        if resume:
            job.accelerator.load_state()
        states = {job.position.step: job.held()}
        while job.position.step < STEPS:
            job.step()
            states[job.position.step] = job.held()
            if job.position.step % 2 == 0:
                job.accelerator.save_state()
        job.accelerator.wait_for_everyone()
        job.accelerator.end_training()
        return states

    return run_ranks(ranks, on_rank, may_die=bool(killed_at))[0]


@pytest.fixture(scope="module", params=[False, True], ids=["DDP", "FSDP2"])
def fsdp(request):
    return request.param


@pytest.fixture(scope="module")
def unbroken(fsdp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, train(accelerate.Accelerator, 2, folder, fsdp=fsdp)


@pytest.fixture(scope="module")
def killed(fsdp, tmp_path_factory):
    """A run that keeps one checkpoint, and died while it saved step 6."""
    folder = tmp_path_factory.mktemp("killed")
    assert (
        train(Accelerator, 2, folder, fsdp=fsdp, killed_at="checkpoint_2", limit=1, asynchronous=fsdp) == DEAD
    )
    assert names_in(folder / "checkpoints") == ["checkpoint_1", "checkpoint_2"]
    return folder


def test_a_killed_run_resumes_bit_equal(fsdp, unbroken, killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "run")
    states = train(Accelerator, 2, folder, resume=True, fsdp=fsdp, limit=1, asynchronous=True)
    assert list(states) == [4, 5, 6, 7]
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])
    assert names_in(folder / "checkpoints") == ["checkpoint_2"]


def test_other_ranks_and_another_strategy_load_every_weight_and_moment(fsdp, unbroken, killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "run")
    states = train(Accelerator, 1 if fsdp else 3, folder, resume=True, fsdp=not fsdp)
    assert_bit_equal(states[4], unbroken[1][4])


def test_it_takes_over_from_the_stock_accelerator(fsdp, unbroken, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/checkpoint_2")
    states = train(Accelerator, 2, folder, resume=True, fsdp=fsdp)
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])
    assert sf.open(folder / "checkpoints/checkpoint_2").format == "shardfmt"


def test_it_saves_to_a_bucket(bucket):
    def save(rank):
        job = Job(Accelerator, None, fsdp=True, asynchronous=True)
        job.step()
        assert job.accelerator.save_state(bucket) == bucket
        state = job.held()
        job.accelerator.end_training()
        return state

    def load(rank):
        job = Job(Accelerator, None)
        job.accelerator.load_state(bucket)
        return job.held()

    saved = run_ranks(2, save)[0]
    assert_bit_equal(run_ranks(1, load)[0], saved)


def test_hooks_run_and_stock_files_go_when_a_folder_is_saved_again(tmp_path):
    def on_rank(rank):
        Job(accelerate.Accelerator, None).accelerator.save_state(tmp_path)
        job, seen = Job(Accelerator, None), []
        job.accelerator.save_state(tmp_path)
        job.accelerator.register_save_state_pre_hook(
            lambda models, weights, folder: torch.save(weights[0], Path(folder, "pytorch_model.bin"))
        )
        job.accelerator.register_load_state_pre_hook(
            lambda models, folder: seen.append((len(models), folder))
        )
        for _ in range(2):
            job.step()
            job.accelerator.save_state(tmp_path)
        job.accelerator.load_state(tmp_path)
        return job.held(), seen

    state, seen = run_ranks(1, on_rank)[0]
    assert seen == [(1, str(tmp_path))]
    assert names_in(tmp_path)[1:] == ["manifest.json", "pytorch_model.bin"]
    from_hook = torch.load(tmp_path / "pytorch_model.bin")
    assert_bit_equal({f"model/{name}": weight for name, weight in from_hook.items()}, only("model/", state))


def test_a_stateful_loader_goes_on_where_it_was(tmp_path):
    def on_rank(rank):
        config = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)

        def start():
            accelerator = Job(Accelerator, None, dataloader_config=config).accelerator
            return accelerator, accelerator.prepare(DataLoader(range(40), batch_size=2, shuffle=True))

        accelerator, loader = start()
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        accelerator.save_state(tmp_path)
        expected = [batch.tolist() for batch in batches]
        accelerator, loader = start()
        accelerator.prepare(DataLoader(range(4), shuffle=True))  # one that the checkpoint does not know
        accelerator.load_state(tmp_path)
        return [batch.tolist() for batch in loader], expected

    for resumed, expected in run_ranks(2, on_rank):
        assert len(expected) == 7
        assert resumed == expected


def test_a_quantized_model_loads_its_adapter(tmp_path):
    def on_rank(rank):
        start_rank(fsdp=False)
        accelerator, model = Accelerator(cpu=True), qlora_model(tmp_path / "base", bits=4)
        accelerator.prepare(model)
        expected = in_memory(model)
        accelerator.save_state(tmp_path / "run")
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(1)
        accelerator.load_state(tmp_path / "run")
        assert_bit_equal(in_memory(model), expected)

    run_ranks(2, on_rank)


def test_the_limit_spares_a_folder_that_is_begun_during_a_save(tmp_path, slow_saves):
    def on_rank(rank):
        accelerator = Job(Accelerator, tmp_path, limit=1, asynchronous=True).accelerator
        for _ in range(2):
            accelerator.save_state()
        (tmp_path / "checkpoints/checkpoint_2").mkdir()  # as a rank that is ahead does, for its hooks
        accelerator.end_training()

    run_ranks(1, on_rank)
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_1", "checkpoint_2"]


def test_what_cannot_work_is_refused(tmp_path):
    def on_rank(rank):
        first = Job(Accelerator, tmp_path).accelerator
        errors = [outcome(first.load_state)]
        first.save_state()
        second = Job(Accelerator, tmp_path).accelerator
        second.register_for_checkpointing(Position())
        return [*errors, outcome(second.save_state), outcome(second.load_state)]

    nothing, taken, objects = run_ranks(1, on_rank)[0]
    assert isinstance(nothing, sf.NotFoundError)
    assert "already holds a checkpoint" in str(taken)
    assert "holds 1 objects of register_for_checkpointing, but 2" in str(objects)
