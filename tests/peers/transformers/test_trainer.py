"""transformers' real Trainer. The expected values come from an unbroken run of the stock class."""

import json
import os
import shutil
import signal
from dataclasses import dataclass, replace

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import shardfmt as sf
from shardfmt.integrations.transformers import Trainer
from tests.integrations.runs import assert_bit_equal, in_memory, kill_before_commit, names_in, only
from tests.peers.transformers.on_cpu import start_rank
from tests.peers.transformers.qlora import qlora_model
from tests.ranks import DEAD, outcome, run_ranks

STEPS = 7


@dataclass(frozen=True)
class Setup:
    fsdp: bool = False
    lora: bool = False
    ranks: int = 2


SETUPS = {
    "DDP": Setup(),
    "FSDP2": Setup(fsdp=True),
    "DDP with LoRA": Setup(lora=True),
    "FSDP2 with LoRA": Setup(fsdp=True, lora=True),
}


def make_model(lora):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=37,
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.2,  # so that a lost random state shows
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    if lora:
        return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"]))
    return model


class Recorder(TrainerCallback):
    """Keeps the state as training begins, and after each step."""

    def __init__(self):
        self.states = {}

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        self.states[state.global_step] = in_memory(model, optimizer)

    on_train_begin = on_step_end


def make_trainer(kind, setup, folder, model=None, options=None, **arguments):
    start_rank(setup.fsdp)
    if setup.fsdp:
        arguments = {"fsdp": True, "fsdp_config": {"version": 2}, **arguments}
    defaults = {
        "max_steps": STEPS,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "ddp_backend": "gloo" if setup.ranks > 1 else None,
    }
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    tokens = torch.randint(37, (20, 6), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return kind(
        model=model or make_model(setup.lora),
        args=TrainingArguments(str(folder), **{**defaults, **quiet, **arguments}),
        train_dataset=data,
        eval_dataset=data[:4],
        **(options or {}),
    )


def train(kind, setup, folder, resume=None, killed_at=None, **arguments):
    def on_rank(rank):
        trainer, recorder = make_trainer(kind, setup, folder, **arguments), Recorder()
        trainer.add_callback(recorder)
        if killed_at:
            kill_before_commit(killed_at)
        trainer.train(resume_from_checkpoint=resume)
        return recorder.states

    return run_ranks(setup.ranks, on_rank, may_die=bool(killed_at))[0]


@pytest.fixture(scope="module", params=SETUPS)
def setup(request):
    return SETUPS[request.param]


@pytest.fixture(scope="module")
def unbroken(setup, tmp_path_factory):
    """The stock Trainer's folder, and its state at every step."""
    folder = tmp_path_factory.mktemp("stock")
    return folder, train(transformers.Trainer, setup, folder)


@pytest.fixture(scope="module")
def killed(setup, tmp_path_factory):
    """A run that keeps one checkpoint, and died while it saved step 6."""
    folder = tmp_path_factory.mktemp("killed")
    options = {"asynchronous": setup.fsdp != setup.lora}
    assert (
        train(Trainer, setup, folder, killed_at="checkpoint-6", save_total_limit=1, options=options) == DEAD
    )
    assert names_in(folder) == ["checkpoint-4", "checkpoint-6"]
    return folder


def test_a_killed_run_resumes_bit_equal(setup, unbroken, killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "run")
    shutil.copytree(folder / "checkpoint-6", folder / "checkpoint-9")  # remains that no save will replace
    options = {"asynchronous": True}
    states = train(Trainer, setup, folder, resume=True, save_total_limit=2, options=options)
    assert list(states) == [4, 5, 6, 7]
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])
    assert names_in(folder) == ["checkpoint-6", "checkpoint-7"]


def test_other_ranks_and_another_strategy_load_every_weight_and_moment(setup, unbroken, killed, tmp_path):
    other = replace(setup, fsdp=not setup.fsdp, ranks=1 if setup.fsdp else 3)
    states = train(Trainer, other, tmp_path, resume=str(killed / "checkpoint-4"), save_strategy="no")
    assert_bit_equal(states[4], unbroken[1][4])
    assert max(states) == STEPS


def test_it_takes_over_from_the_stock_trainer(setup, unbroken, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    states = train(Trainer, setup, folder, resume=str(folder / "checkpoint-4"))
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])
    assert sf.open(folder / "checkpoint-6").format == "shardfmt"
    left = names_in(folder / "checkpoint-6")
    assert [name for name in left if name.endswith((".safetensors", ".pt", ".pth", ".bin"))] == [
        "training_args.bin"
    ]


def test_a_checkpoint_opens_as_it_is(setup, unbroken, killed):
    checkpoint = sf.open(killed / "checkpoint-4")
    expected = only(("model/", "optimizer/"), unbroken[1][4])
    if setup.lora:
        expected = {name: tensor for name, tensor in expected.items() if "lora_" in name}
    assert_bit_equal({name: checkpoint.read(name) for name in checkpoint.tensors}, expected)
    assert json.loads(checkpoint.attachments["trainer_state.json"])["global_step"] == 4


def test_an_export_of_a_checkpoint_loads_in_transformers(setup, unbroken, killed, tmp_path):
    sf.export(killed / "checkpoint-4", tmp_path / "hf", format="hf")
    if setup.lora:
        model = peft.PeftModel.from_pretrained(make_model(lora=False), tmp_path / "hf")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert_bit_equal(in_memory(model), only("model/", unbroken[1][4]))


def test_the_best_model_ends_in_an_ordinary_folder(setup, unbroken, tmp_path):
    def on_rank(rank):
        scores = iter([3.0, 1.0, 2.0, 4.0])
        trainer = make_trainer(
            Trainer,
            setup,
            tmp_path / "run",
            options={"asynchronous": True, "compute_metrics": lambda _: {"score": next(scores)}},
            eval_strategy="steps",
            eval_steps=2,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            greater_is_better=False,
            save_total_limit=1,
        )
        recorder = Recorder()
        trainer.add_callback(recorder)
        trainer.train()
        trainer.save_model(str(tmp_path / "final"))
        return recorder.states

    states = run_ranks(setup.ranks, on_rank)[0]
    assert names_in(tmp_path / "run") == ["checkpoint-4"]
    if setup.lora:
        model = peft.PeftModel.from_pretrained(make_model(lora=False), tmp_path / "final")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert_bit_equal(in_memory(model), only("model/", states[4]))


def test_the_tokenizer_is_in_the_folder_and_in_an_export(tmp_path):
    words = Tokenizer(WordLevel({"a": 0, "b": 1, "c": 2}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    options = {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}
    train(Trainer, Setup(), tmp_path / "run", max_steps=2, options=options)
    sf.export(tmp_path / "run", tmp_path / "hf", format="hf")
    for folder in ("run/checkpoint-2", "hf"):
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / folder).encode("c") == [2]


def test_a_run_folder_stands_for_its_latest_checkpoint(setup, killed, tmp_path):
    assert min(train(Trainer, setup, tmp_path, resume=killed, max_steps=5)) == 4


def test_it_resumes_from_a_bucket(bucket, tmp_path):
    setup = Setup(ranks=1)
    states = train(Trainer, setup, tmp_path / "first")
    run_ranks(1, lambda rank: sf.reshard(tmp_path / "first/checkpoint-4", bucket).path)
    assert_bit_equal(train(Trainer, setup, tmp_path / "second", resume=bucket)[STEPS], states[STEPS])


def test_a_frozen_adapter_is_saved_too(tmp_path):
    def on_rank(rank):
        model = make_model(lora=True)
        model.add_adapter("reference", peft.LoraConfig(r=2, target_modules=["k_proj"]))
        make_trainer(Trainer, Setup(ranks=1), tmp_path, model=model, max_steps=2).train()
        return in_memory(model)

    (state,) = run_ranks(1, on_rank)
    checkpoint = sf.open(tmp_path / "checkpoint-2")
    expected = {name: tensor for name, tensor in state.items() if ".reference." in name}
    assert_bit_equal({name: checkpoint.read(name) for name in expected}, expected)


@pytest.mark.parametrize(("bits", "frozen_adapter"), [(4, False), (4, True), (8, False)])
def test_qlora_takes_its_quantized_weights_from_the_base_model(tmp_path, bits, frozen_adapter):
    def on_rank(rank):
        def run(kind, folder, seed=0, resume=None):
            model = qlora_model(tmp_path / f"base-{seed}", bits, seed)
            if frozen_adapter:  # which has the whole model saved
                model.add_adapter("reference", peft.LoraConfig(r=2, target_modules=["k_proj"]))
            before = in_memory(model)
            make_trainer(kind, Setup(ranks=1), tmp_path / folder, model=model, max_steps=3).train(resume)
            return before, in_memory(model)

        _, expected = run(transformers.Trainer, "stock")
        run(Trainer, "first")
        checkpoint = str(tmp_path / "first/checkpoint-2")
        assert_bit_equal(run(Trainer, "second", resume=checkpoint)[1], expected)
        before, after = run(Trainer, "third", seed=1, resume=checkpoint)
        layer = "model/base_model.model.model.layers.0.mlp.up_proj."
        assert_bit_equal(only(layer, after), only(layer, before))

    run_ranks(1, on_rank)
    assert frozen_adapter or all("lora_" in name for name in sf.open(tmp_path / "first").tensors)


def test_ranks_save_together_when_one_is_terminated_first(tmp_path):
    class Terminating(TrainerCallback):
        def __init__(self, manager):
            self.manager = manager

        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2 and args.process_index == 1:
                self.manager._enable_checkpoint()  # what its timer calls after a SIGTERM

    def on_rank(rank):
        handler = signal.getsignal(signal.SIGTERM)
        trainer = make_trainer(Trainer, Setup(), tmp_path, enable_jit_checkpoint=True, save_strategy="no")
        trainer.add_callback(Terminating(signal.getsignal(signal.SIGTERM).__self__))
        assert trainer.train().global_step == 3
        assert signal.getsignal(signal.SIGTERM) == handler

    run_ranks(2, on_rank)
    assert names_in(tmp_path) == ["checkpoint-3"]
    expected = train(transformers.Trainer, Setup(), tmp_path / "stock", save_strategy="no")
    assert_bit_equal(train(Trainer, Setup(), tmp_path, resume=True)[STEPS], expected[STEPS])


def test_a_subclass_resumes_from_weights_alone(tmp_path):
    class Mine(Trainer, transformers.Seq2SeqTrainer):
        def __init__(self, args, **kwargs):
            args.generation_config = None
            super().__init__(args=args, **kwargs)

    first = train(Mine, Setup(ranks=1), tmp_path, save_only_model=True, max_steps=2)
    second = train(Mine, Setup(ranks=1), tmp_path, resume=True, max_steps=3)
    assert all(name.startswith("model/") for name in sf.open(tmp_path / "checkpoint-2").tensors)
    assert_bit_equal(only("model/", second[2]), only("model/", first[2]))


def test_weights_that_a_subclass_writes_stay_and_do_not_finish_a_killed_save(tmp_path):
    class Mine(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            torch.save(self.model.state_dict(), f"{output_dir}/pytorch_model.bin")

    setup = Setup(ranks=1)
    expected = train(transformers.Trainer, setup, tmp_path / "stock", save_strategy="no")
    assert train(Mine, setup, tmp_path, killed_at="checkpoint-4") == DEAD
    with pytest.raises(AssertionError, match="checkpoint-4 did not finish"):
        train(Mine, setup, tmp_path, resume=get_last_checkpoint(tmp_path))
    assert_bit_equal(train(Mine, setup, tmp_path, resume=True)[STEPS], expected[STEPS])
    assert (tmp_path / "checkpoint-2/pytorch_model.bin").exists()


def test_a_stock_checkpoint_counts_whatever_its_weights_are_called(tmp_path):
    setup = Setup(ranks=1)
    train(transformers.Trainer, setup, tmp_path, max_steps=2, save_only_model=True)
    (tmp_path / "checkpoint-2/model.safetensors").rename(tmp_path / "checkpoint-2/projector.safetensors")
    train(Trainer, setup, tmp_path, max_steps=1, save_total_limit=2)
    assert names_in(tmp_path) == ["checkpoint-1", "checkpoint-2"]


def test_what_cannot_work_is_refused(tmp_path):
    def on_rank(rank):
        setup = Setup(ranks=1)
        transformers.Trainer.init_hf_repo = lambda self: None  # which would go to the Hub
        sf.save({"model": make_model(lora=False)}, tmp_path / "plain")
        os.makedirs(tmp_path / "run/checkpoint-2")
        trainer = make_trainer(Trainer, setup, tmp_path / "run")
        return [
            outcome(make_trainer, Trainer, setup, tmp_path, push_to_hub=True),
            outcome(trainer.train, True),
            outcome(trainer.train, str(tmp_path / "plain")),
            outcome(trainer.train, str(tmp_path / "run/checkpoint-2")),
        ]

    hub, nothing, plain, unfinished = run_ranks(1, on_rank)[0]
    assert 'hub_strategy="end"' in str(hub)
    assert isinstance(nothing, ValueError) and "No valid checkpoint" in str(nothing)
    assert "a Trainer did not save it" in str(plain)
    assert isinstance(unfinished, sf.NotFoundError)
