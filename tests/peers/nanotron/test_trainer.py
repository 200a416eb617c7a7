"""nanotron 0.4's real `train`. The expected values are in the memory of an unbroken run of the stock class.

Its forward pass needs flash attention, so the gradients are made up, alike on every mesh.
"""

import math
import runpy
import shutil
import sys
import threading
from unittest import mock

import nanotron.trainer
import pytest
import torch
import yaml
from nanotron.random import branch_random_state

import shardfmt as sf
from shardfmt.integrations.nanotron import DistributedTrainer
from tests.integrations.runs import assert_bit_equal, kill_before_commit, names_in, only
from tests.interop.nanotron.trainer import joined, patch_out_cuda, run_config, shards, step
from tests.ranks import DEAD, outcome, run_ranks

STEPS = 7
STOCK = nanotron.trainer.DistributedTrainer
SAVED = {"tp": 2, "pp": 2}
EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"


def make_config(folder, sizes, resume=None, vocabulary=72, **checkpoints):
    config = run_config(folder, **sizes)
    config["tokens"]["train_steps"] = STEPS
    config["model"]["model_config"]["vocab_size"] = vocabulary
    config["checkpoints"].update(checkpoint_interval=2, **checkpoints)
    if resume is not None:
        config["checkpoints"]["resume_checkpoint_path"] = str(resume)
    return config


def run(trainer):
    """Go through nanotron's loop. Returns this rank's shards at each step, and the samples consumed."""
    states = {trainer.iteration_step: shards(trainer)} if trainer.iteration_step else {}

    def training_step(dataloader):
        step(trainer, trainer.iteration_step)
        states[trainer.iteration_step] = shards(trainer)
        trainer.post_train_step()
        return None, None

    trainer.training_step = training_step
    trainer.train_step_logs = lambda **_: None
    trainer.train(iter(()))
    assert trainer.consumed_train_samples == STEPS * 4
    return states


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    def launch(config, function, killed_at=None):
        """What `function(config_file)` gives on each rank."""
        file = tmp_path_factory.mktemp("launch") / "config.yaml"
        file.write_text(yaml.dump(config))

        def on_rank(rank):
            if killed_at:
                kill_before_commit(killed_at)
            patch_out_cuda()
            return function(str(file))

        size = math.prod(config["parallelism"][axis] for axis in ("tp", "pp", "dp"))
        return run_ranks(size, on_rank, may_die=bool(killed_at))

    return launch


@pytest.fixture(scope="module")
def train(launch):
    def train(kind, config, killed_at=None, **options):
        """The whole tensors at each step."""
        ranks = launch(config, lambda file: run(kind(file, **options)), killed_at)
        if DEAD in ranks:
            return DEAD
        return {number: joined([rank[number] for rank in ranks]) for number in ranks[0]}

    return train


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, train(STOCK, make_config(folder, SAVED))


@pytest.fixture(scope="module")
def killed(train, tmp_path_factory):
    """A run that was told to resume from its own empty folder, and died while it saved step 6."""
    folder = tmp_path_factory.mktemp("killed")
    config = make_config(folder, SAVED, resume=folder)
    assert train(DistributedTrainer, config, killed_at="6", asynchronous=True) == DEAD
    assert names_in(folder) == ["2", "4", "6", "latest.txt"]
    assert (folder / "latest.txt").read_text() == "4"
    return folder


def test_a_killed_run_resumes_bit_equal_with_no_random_initialisation(train, unbroken, killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "run")
    config = make_config(folder, SAVED, resume=folder, save_initial_state=True)
    with mock.patch.object(nanotron.trainer.LlamaForTraining, "init_model_randomly", None):
        states = train(DistributedTrainer, config)
    assert list(states) == [4, 5, 6, 7]
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])
    assert (folder / "latest.txt").read_text() == "6"
    assert names_in(folder / "4") == names_in(killed / "4")
    assert len(list(folder.glob("6/data-*"))) == 1


@pytest.mark.parametrize("sizes", [{"tp": 4}, {"pp": 2, "dp": 2, "zero": 1}, {"dp": 2}], ids=str)
@pytest.mark.parametrize("format", ["shardfmt", "nanotron"])
def test_another_mesh_goes_on_alike_from_either_format(train, unbroken, killed, tmp_path, format, sizes):
    resume = killed if format == "shardfmt" else unbroken[0] / "4"
    states = train(DistributedTrainer, make_config(tmp_path, sizes, resume=resume))
    assert sum(name.endswith(("/exp_avg", "/exp_avg_sq", "/master")) for name in states[4]) == 3 * 26
    assert_bit_equal(states[4], unbroken[1][4])
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])
    checkpoint = sf.open(tmp_path)
    assert_bit_equal({name: checkpoint.read(name) for name in states[6]}, unbroken[1][6])


def test_both_kinds_of_random_state_go_on(launch, tmp_path):
    def draw(trainer):
        with branch_random_state(trainer.random_states, "tp_synced", enabled=True):
            shared = torch.rand(()).item()
        return shared, torch.rand(()).item()

    def save(file):
        trainer = DistributedTrainer(file)
        step(trainer, 1)
        draw(trainer)
        trainer.save_checkpoint()
        return draw(trainer)

    config = make_config(tmp_path, {"tp": 2}, resume=tmp_path)
    config["parallelism"].update(tp_mode="ALL_REDUCE", tp_linear_async_communication=False)
    expected = launch(config, save)
    assert launch(config, lambda file: draw(DistributedTrainer(file))) == expected


def test_the_padded_vocabulary_grows_and_shrinks(train, tmp_path):
    first = train(STOCK, make_config(tmp_path / "a", {"tp": 2}, vocabulary=69))
    second = train(
        DistributedTrainer, make_config(tmp_path / "b", {"tp": 4}, tmp_path / "a/2", vocabulary=69)
    )
    config = yaml.safe_load((tmp_path / "b/4/config.yaml").read_text())
    assert config["model"]["model_config"]["vocab_size"] == 69
    third = train(DistributedTrainer, make_config(tmp_path / "c", {}, tmp_path / "b/4", vocabulary=69))

    grown, shrunk = dict(first[2]), dict(second[4])
    for name in grown:
        if EMBEDDING in name and not name.endswith("/step"):
            assert len(grown[name]) == 70
            grown[name] = torch.nn.functional.pad(grown[name], (0, 0, 0, 2))
            shrunk[name] = shrunk[name][:69]
    assert_bit_equal(second[2], grown)
    assert_bit_equal(third[4], shrunk)


def test_tokens_are_added_as_the_error_advises(train, killed, tmp_path):
    sf.reshard(killed, tmp_path / "grown", format="nanotron", vocab_size=80)
    states = train(DistributedTrainer, make_config(tmp_path / "run", {}, tmp_path / "grown", vocabulary=80))
    assert len(states[4][f"model/{EMBEDDING}"]) == 80


def test_a_run_starts_from_weights_alone(launch, unbroken, killed, tmp_path):
    config = make_config(tmp_path, {"tp": 2})
    config["model"]["init_method"] = {"path": str(killed / "4")}

    def start(file):
        trainer = DistributedTrainer(file)
        assert trainer.iteration_step == 0
        return shards(trainer)

    state, weights = joined(launch(config, start)), only("model/", unbroken[1][4])
    masters = {f"optimizer/state/{name[6:]}/master": weight.float() for name, weight in weights.items()}
    assert_bit_equal(state, {**weights, **masters})


def test_a_run_goes_on_without_its_masters(launch, unbroken, killed, tmp_path):
    config = make_config(tmp_path, {}, resume=killed)
    config["optimizer"]["accumulate_grad_in_fp32"] = False

    def moment_of_the_embedding(file):
        trainer = DistributedTrainer(file)
        weight = trainer.unwrapped_model.get_parameter(EMBEDDING)
        return trainer.optimizer.optimizer.state[weight]["exp_avg"]

    expected = unbroken[1][4][f"optimizer/state/{EMBEDDING}/exp_avg"].bfloat16()
    torch.testing.assert_close(launch(config, moment_of_the_embedding)[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_hooks_see_each_step_once_and_committed(launch, tmp_path, asynchronous):
    class Watched(DistributedTrainer):
        def pre_save_checkpoint(self):
            self.seen.append(("before", self.iteration_step))

        def post_save_checkpoint(self):
            assert sf.open(tmp_path).metadata.metas.last_train_step == self.iteration_step
            assert threading.current_thread() is threading.main_thread()
            self.seen.append(("after", self.iteration_step))

    def watch(file):
        trainer = Watched(file, asynchronous=asynchronous)
        trainer.seen = []
        run(trainer)
        return trainer.seen

    expected = [(hook, number) for number in (0, 2, 4, 6) for hook in ("before", "after")]
    assert launch(make_config(tmp_path, {"tp": 2}, save_initial_state=True), watch) == [expected] * 2


def test_it_replaces_a_step_that_nanotron_saved(train, unbroken, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    train(DistributedTrainer, make_config(folder, {}, resume=folder / "4"))
    left = [name for name in names_in(folder / "6") if not name.startswith("data-")]
    assert left == ["config.yaml", "manifest.json", "model_config.json"]


def test_stock_nanotron_resumes_from_a_step_that_is_converted_back(train, unbroken, killed, tmp_path):
    sf.reshard(killed, tmp_path / "4", format="nanotron", tp=2, pp=1)
    states = train(STOCK, make_config(tmp_path / "run", {"tp": 2}, resume=tmp_path / "4"))
    assert_bit_equal(states[4], unbroken[1][4])


def test_a_commit_without_latest_txt_is_found(train, killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "run")
    (folder / "latest.txt").unlink()
    assert min(train(DistributedTrainer, make_config(folder, {}, resume=folder))) == 4


def test_a_run_that_cannot_go_on_never_starts_afresh(launch, killed, tmp_path):
    lost = shutil.copytree(killed, tmp_path / "lost")
    shutil.rmtree(lost / "4")
    over = make_config(tmp_path, {}, resume=killed)
    over["tokens"]["train_steps"] = 4

    def error_of(config, kind=DistributedTrainer):
        return launch(config, lambda file: outcome(kind, file))[0]

    assert isinstance(error_of(make_config(tmp_path, {}, resume=lost)), sf.CheckpointError)
    assert isinstance(error_of(make_config(tmp_path, {}, resume=killed / "6")), sf.NotFoundError)
    assert isinstance(error_of(make_config(tmp_path, {}, resume=killed, vocabulary=80)), sf.MismatchError)
    assert "raise tokens.train_steps" in str(error_of(over))
    assert isinstance(error_of(make_config(tmp_path, {}, resume=killed / "4"), STOCK), Exception)


def test_a_run_lives_in_a_bucket(bucket, train, unbroken):
    first = train(DistributedTrainer, make_config(bucket, {"tp": 2}, resume=bucket), asynchronous=True)
    second = train(DistributedTrainer, make_config(bucket, {}, resume=bucket))
    assert list(second) == [6, 7]
    assert_bit_equal(second[STEPS], first[STEPS])


@pytest.mark.parametrize("module", ["nanotron.trainer", "shardfmt.integrations.nanotron"])
def test_the_launcher_runs_an_unchanged_script(launch, killed, tmp_path, module):
    (tmp_path / "beside_the_script.py").write_text("from tests.peers.nanotron.test_trainer import run")
    (tmp_path / "run_train.py").write_text(
        "import sys\n"
        f"from {module} import DistributedTrainer\n"
        "from beside_the_script import run\n"
        "if __name__ == '__main__' and sys.argv[1] == '--config-file':\n"
        "    assert min(run(DistributedTrainer(sys.argv[2]))) == 4\n"
    )

    def through_the_launcher(file):
        sys.argv = ["launcher", "--asynchronous", str(tmp_path / "run_train.py"), "--config-file", file]
        del sys.modules["shardfmt.integrations.nanotron"]
        runpy.run_module("shardfmt.integrations.nanotron", run_name="__main__", alter_sys=True)

    launch(make_config(tmp_path / "run", {"tp": 2}, resume=killed), through_the_launcher)
    checkpoint = sf.open(tmp_path / "run")
    assert (checkpoint.format, checkpoint.metadata.metas.last_train_step) == ("shardfmt", 6)
