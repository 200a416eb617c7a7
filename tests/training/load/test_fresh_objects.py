"""A fresh object may look quite unlike the one that was saved, and still gets what `torch.load` gives."""

import copy
import dataclasses
import enum
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import shardfmt as sf
from tests.ranks import run_ranks
from tests.training.objects import AppState
from tests.training.resuming import assert_resumes, train_step, two_layers, unbroken_and_resumed


class Box:
    def __init__(self, item):
        self.item = item

    def state_dict(self):
        return {"item": self.item}

    def load_state_dict(self, state_dict):
        self.item = state_dict["item"]


def resumed_item(folder, fresh, saved):
    sf.save({"box": Box(saved)}, folder / "step")
    box = Box(fresh)
    sf.load({"box": box}, folder / "step")
    return box.item


@pytest.mark.parametrize("fresh", [None, [], [torch.zeros(2), torch.zeros(2)], deque()], ids=repr)
@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_parameter_that_is_made_late_comes_back_as_one(tmp_path, fresh, requires_grad):
    saved = nn.Parameter(torch.ones(2), requires_grad)
    kind = deque if type(fresh) is deque else list
    first, second = resumed_item(tmp_path, copy.deepcopy(fresh), kind([saved, saved]))
    assert repr(first) == repr(saved) and type(first) is nn.Parameter and first is second


def test_a_dict_with_digits_as_keys_is_not_taken_for_a_list(tmp_path):
    saved = {"10": torch.ones(1), "2": torch.zeros(1)}
    assert repr(resumed_item(tmp_path, [], saved)) == repr(saved)


def resume_dtensors_in_containers(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    wholes = [torch.arange(6.0).view(3, 2) + number for number in range(3)]
    shards = [distribute_tensor(whole, mesh, [Shard(0)]) for whole in wholes]
    sf.save({"box": Box([deque(shards[:2], 3), nn.Parameter(shards[2])])}, folder)
    for recent in ([], [torch.zeros_like(shards[0])]):
        sf.load({"box": (box := Box([deque(recent, 3), None]))}, folder, mesh=mesh)
        recent, late = box.item
        assert recent.maxlen == 3 and isinstance(late, nn.Parameter) and late.requires_grad
        assert {each.placements for each in (*recent, late)} == {(Shard(0),)}
        torch.testing.assert_close([each.full_tensor() for each in (*recent, late)], wholes, rtol=0, atol=0)
    with pytest.raises(sf.MismatchError, match="2 items, but its maxlen is 1"):
        sf.load({"box": Box([deque(maxlen=1), None])}, folder, mesh=mesh)


def test_dtensors_in_a_deque_and_as_a_late_parameter(tmp_path):
    run_ranks(2, resume_dtensors_in_containers, tmp_path)


def resume_batch_norm_within_an_object(rank, folder):
    def make_state():
        model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2, momentum=1.0))
        return model, {"app": AppState(model, torch.optim.SGD(model.parameters()))}

    (model, saved), (fresh, resumed) = make_state(), make_state()
    model(torch.full((3, 2), rank + 1.0))
    sf.save(saved, folder)
    sf.load(resumed, folder)
    assert fresh.module.running_mean.tolist() == [1.0, 1.0]  # rank 0's, which DDP hands out at each step


def test_buffers_may_differ_between_ranks_within_an_object_too(tmp_path):
    run_ranks(2, resume_batch_norm_within_an_object, tmp_path)


class History:
    """While it is empty, it cannot give its state."""

    def __init__(self):
        super().__init__()
        self.items = []

    def get_extra_state(self):
        return {"items": torch.stack(self.items)}

    def set_extra_state(self, state):
        self.items = list(state["items"])


class HistoryObject(History):
    state_dict, load_state_dict = History.get_extra_state, History.set_extra_state


class HistoryModule(History, nn.Module):
    pass


@pytest.mark.parametrize("kind", [HistoryObject, HistoryModule])
def test_an_object_that_cannot_give_its_state_yet(tmp_path, kind):
    assert_resumes(tmp_path, lambda: {"log": kind()}, lambda state: state["log"].items.append(torch.randn(2)))


@pytest.mark.parametrize("pack", [lambda tensor: tensor.numpy(), lambda tensor: copy.deepcopy(tensor * 1)])
def test_a_state_dict_that_is_written_for_detached_tensors(tmp_path, pack):
    class Packed(nn.Linear):
        def state_dict(self, **options):
            return {key: pack(tensor) for key, tensor in super().state_dict(**options).items()}

        def load_state_dict(self, state_dict):
            return super().load_state_dict({key: torch.as_tensor(item) for key, item in state_dict.items()})

    def make_state():
        model = Packed(4, 3)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    assert_resumes(tmp_path, make_state)


class Unfreezer:
    """Trains the last layer too from its second step on."""

    def __init__(self, model):
        self.model, self.adam = model, torch.optim.Adam(model[0].parameters())

    def unfreeze(self):
        if len(self.adam.param_groups) == 1:
            self.adam.add_param_group({"params": self.model[2].parameters(), "lr": 0.1})

    def step(self):
        self.adam.step()
        self.unfreeze()

    def state_dict(self):
        return {"adam": self.adam.state_dict()}

    def load_state_dict(self, state_dict):
        if len(state_dict["adam"]["param_groups"]) == 2:
            self.unfreeze()
        self.adam.load_state_dict(state_dict["adam"])


def unfreezing_state():
    model = two_layers()
    return {"model": model, "optimizer": Unfreezer(model)}


def test_an_object_adds_a_group_to_its_optimizer_as_it_loads(tmp_path):
    assert_resumes(tmp_path, unfreezing_state)


def test_an_added_group_that_was_saved_by_position(tmp_path):
    trained, fresh = unfreezing_state(), unfreezing_state()
    for _ in range(3):
        train_step(trained)
    torch.save({key: thing.state_dict() for key, thing in trained.items()}, tmp_path / "state.pt")
    sf.load(fresh, tmp_path / "state.pt")
    torch.testing.assert_close(
        fresh["optimizer"].state_dict(), trained["optimizer"].state_dict(), rtol=0, atol=0
    )


def test_a_list_that_is_only_named_like_one_rate_for_each_group(tmp_path):
    class Recorder(Box):
        def state_dict(self):
            return {"past_lrs": self.item}

        def load_state_dict(self, state_dict):
            self.item = state_dict["past_lrs"]

    def make_state():
        model, recorder = two_layers(), Recorder([1.0])
        recorder.optimizer = torch.optim.Adam(model.parameters())
        return {"model": model, "optimizer": recorder.optimizer, "recorder": recorder}

    assert_resumes(tmp_path, make_state, lambda state: state["recorder"].item.append(0.5))


def test_an_optimizer_that_only_has_a_method_of_zero_redundancy(tmp_path):
    class Compatible(torch.optim.Adam):
        def consolidate_state_dict(self, to=0):
            pass

    def make_state():
        model = two_layers()
        return {"model": model, "optimizer": Compatible(model.parameters())}

    assert_resumes(tmp_path, make_state)


def save_counting_zero(rank, folder):
    class Counting(ZeroRedundancyOptimizer):
        def state_dict(self):
            return {"count": 3, "local": self.optim.state_dict()}

    model = two_layers()
    with pytest.warns(UserWarning, match="its own state_dict and hooks do not run"):
        sf.save(
            {"model": model, "optimizer": Counting(model.parameters(), torch.optim.Adam)}, folder / "step"
        )


def test_a_state_dict_around_zero_redundancy_is_not_skipped_in_silence(tmp_path):
    run_ranks(1, save_counting_zero, tmp_path)


@pytest.mark.parametrize(
    ("fresh", "saved"),
    [
        ([], {"a": torch.ones(2)}),
        ([torch.zeros(2)], {5: torch.ones(2), 2: torch.zeros(1)}),
        ((), [torch.ones(300_000)]),
    ],
)
def test_a_container_comes_back_as_the_kind_that_was_saved(tmp_path, fresh, saved):
    item = resumed_item(tmp_path, fresh, saved)
    assert type(item) is type(saved)
    torch.testing.assert_close(item, saved, rtol=0, atol=0)


def test_a_tensor_that_was_made_late_still_needs_its_gradient(tmp_path):
    item = resumed_item(tmp_path, None, [torch.ones(2, requires_grad=True), torch.ones(2)])
    assert [tensor.requires_grad for tensor in item] == [True, False]


@dataclasses.dataclass
class Warmup:
    steps: int = 0


@dataclasses.dataclass
class Decay:
    steps: int = 0


class Phase(enum.Enum):
    TRAIN = 1


def test_a_defaultdict_shows_the_type_of_its_items(tmp_path):
    def step(state):
        counts, records = state["box"].item
        counts["web"][len(counts["web"])] += 1
        records["web"].steps += 1

    def make_state():
        return {"box": Box([defaultdict(partial(defaultdict, int)), defaultdict(Warmup)])}

    unbroken, resumed = unbroken_and_resumed(tmp_path, make_state, step)
    assert resumed["box"].item == unbroken["box"].item


@pytest.mark.parametrize(
    ("fresh", "saved", "text"),
    [
        (Warmup(), Decay(3), "it held Decay.* it is Warmup now"),
        (None, Phase.TRAIN, "it held Phase.*plain data"),
    ],
)
def test_a_value_that_changes_its_class_warns(tmp_path, fresh, saved, text):
    with pytest.warns(UserWarning, match=text):
        resumed_item(tmp_path, fresh, saved)


class Switcher:
    """Goes from Adam to SGD in its second step."""

    def __init__(self, model):
        self.model, self.steps, self.inner = model, 0, torch.optim.Adam(model.parameters())

    def switch(self):
        self.inner = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)

    def step(self):
        self.steps += 1
        if self.steps == 2:
            self.switch()
        self.inner.step()

    def state_dict(self):
        return {"steps": self.steps, "inner": self.inner.state_dict()}

    def load_state_dict(self, state_dict):
        self.steps = state_dict["steps"]
        if self.steps >= 2:
            self.switch()
        self.inner.load_state_dict(state_dict["inner"])


def test_another_kind_of_optimizer_loads_only_if_its_holder_switches_to_it(tmp_path):
    def make_state():
        model = two_layers()
        return {"model": model, "optimizer": Switcher(model)}

    assert_resumes(tmp_path, make_state)
    stubborn = make_state()
    stubborn["optimizer"].switch = lambda: None
    with pytest.raises(sf.MismatchError, match=r"another kind of optimizer.*partly loaded"):
        sf.load(stubborn, tmp_path / "3")


def test_a_defaultdict_that_comes_back_as_a_dict_warns(tmp_path):
    sf.save({"box": Box(defaultdict(list, web=[1]))}, tmp_path)
    with pytest.warns(sf.CheckpointWarning, match="box: it held defaultdict"):
        sf.load({"box": Box(None)}, tmp_path)
    assert not sf.load({"box": Box(defaultdict(list))}, tmp_path).notices


def test_a_defaultdict_of_each_rank_keeps_its_type_without_a_notice(tmp_path):
    sf.save({"seen": sf.PerRank(defaultdict(int, web=2))}, tmp_path)
    seen = defaultdict(int)
    assert not sf.load({"seen": sf.PerRank(seen)}, tmp_path).notices
    assert seen == {"web": 2}


def test_a_namespace_with_tensors_gets_the_attributes_that_it_had_gained(tmp_path):
    sf.save({"box": Box(SimpleNamespace(mean=torch.ones(2), count=3, peak=torch.arange(4)))}, tmp_path)
    fresh = Box(SimpleNamespace(mean=torch.zeros(2)))
    sf.load({"box": fresh}, tmp_path)
    assert (fresh.item.mean.tolist(), fresh.item.count) == ([1.0, 1.0], 3)
    assert fresh.item.peak.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: [tensor]])
def test_a_tensor_that_overlaps_itself_is_replaced_and_not_filled(tmp_path, wrap):
    saved = torch.arange(12.0).view(4, 3)
    sf.save({"box": Box(wrap(saved))}, tmp_path)
    fresh = Box(wrap(torch.zeros(6).unfold(0, 3, 1)))
    sf.load({"box": fresh}, tmp_path)
    torch.testing.assert_close(fresh.item, wrap(saved), rtol=0, atol=0)


def test_an_expanded_tensor_that_cannot_be_replaced_is_refused_before_anything_changes(tmp_path):
    sf.save({"first": torch.ones(2), "scale": torch.arange(4.0)}, tmp_path)
    state = {"first": torch.zeros(2), "scale": torch.ones(1).expand(4)}
    with pytest.raises(sf.MismatchError, match="scale: its elements share their memory"):
        sf.load(state, tmp_path)
    assert not state["first"].any()


def test_an_object_that_answers_to_any_attribute_is_taken_for_no_optimizer(tmp_path):
    class Composable(Box):
        def __getattr__(self, name):  # as the metrics of ignite do
            return lambda: self

    sf.save({"metric": Composable(3)}, tmp_path)
    fresh = Composable(0)
    sf.load({"metric": fresh}, tmp_path)
    assert fresh.item == 3
