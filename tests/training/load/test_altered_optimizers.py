"""Hooks and wrappers around torch's own optimizers get back exactly the state that they gave."""

import copy
from functools import partial

import pytest
import torch

import shardfmt as sf
from tests.training.resuming import assert_resumes, train_step, two_layers

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
ADAM = partial(torch.optim.Adam, lr=0.01)


def changed(state_dict, change):
    return {**state_dict, "state": {index: change(dict(each)) for index, each in state_dict["state"].items()}}


def with_hooks(optimizer, pack, unpack):
    optimizer.register_state_dict_post_hook(lambda _, state_dict: changed(state_dict, pack))
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: changed(state_dict, unpack))
    return optimizer


class Wrapper:
    def __init__(self, optimizer, pack, unpack):
        self.inner, self.pack, self.unpack, self.step = optimizer, pack, unpack, optimizer.step

    def state_dict(self):
        return changed(self.inner.state_dict(), self.pack)

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(changed(state_dict, self.unpack))


def as_halves(state):
    return {
        **state,
        "exp_avg": state["exp_avg"].flatten().view(torch.float16),
        "shape": state["exp_avg"].shape,
    }


def from_halves(state):
    shape = state.pop("shape")
    return {**state, "exp_avg": state["exp_avg"].view(torch.float32).view(shape)}


CHANGES = {
    "scaled": (
        SGD,
        lambda state: {key: item * 2 for key, item in state.items()},
        lambda state: {key: item / 2 for key, item in state.items()},
    ),
    "renamed": (
        ADAM,
        lambda state: {f"adam_{key}": item for key, item in state.items()},
        lambda state: {key.removeprefix("adam_"): item for key, item in state.items()},
    ),
    "fused": (
        ADAM,
        lambda state: {"step": state["step"], "both": torch.stack([state["exp_avg"], state["exp_avg_sq"]])},
        lambda state: {"step": state["step"], "exp_avg": state["both"][0], "exp_avg_sq": state["both"][1]},
    ),
    "counted in integers": (
        ADAM,
        lambda state: {**state, "step": int(state["step"])},
        lambda state: {**state, "step": torch.tensor(float(len(range(state["step"]))))},
    ),
    "flat in another dtype": (ADAM, as_halves, from_halves),
}


@pytest.mark.parametrize("around", [with_hooks, Wrapper])
@pytest.mark.parametrize("change", CHANGES)
def test_state_that_is_changed_on_its_way_out_and_in(tmp_path, change, around):
    kind, pack, unpack = CHANGES[change]

    def make_state():
        model = two_layers()
        return {"model": model, "optimizer": around(kind(model.parameters()), pack, unpack)}

    assert_resumes(tmp_path, make_state)


class Rebuilder:
    """Makes its optimizer anew before it loads."""

    def __init__(self, model):
        self.model, self.inner = model, SGD(model.parameters())

    def step(self):
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state_dict):
        self.inner = SGD(self.model.parameters())
        self.inner.load_state_dict(state_dict["inner"])


def test_momentum_reaches_an_optimizer_that_is_made_during_the_load(tmp_path):
    def make_state():
        model = two_layers()
        return {"model": model, "optimizer": Rebuilder(model)}

    assert_resumes(tmp_path, make_state)


class Pair:
    """Gives copies of two state dicts, in another order than it asked for them."""

    def __init__(self, first, second):
        self.first, self.second = first, second

    def step(self):
        self.first.step()
        self.second.step()

    def state_dict(self):
        first, second = self.first.state_dict(), self.second.state_dict()
        return copy.deepcopy({"second": second, "first": first})

    def load_state_dict(self, state_dict):
        self.first.load_state_dict(state_dict["first"])
        self.second.load_state_dict(state_dict["second"])


@pytest.mark.parametrize(("kind", "hidden"), [(SGD, 4), (ADAM, 6)])
def test_copied_state_dicts_return_to_their_own_optimizers(tmp_path, kind, hidden):
    def make_state():
        model = two_layers(hidden)
        return {"model": model, "optimizer": Pair(kind(model[0].parameters()), kind(model[2].parameters()))}

    assert_resumes(tmp_path, make_state)


def test_copied_state_dicts_are_stored_under_their_own_parameters_names(tmp_path):
    model = two_layers(4)
    pair = Pair(ADAM(model[0].parameters()), ADAM(model[2].parameters()))
    train_step(state := {"model": model, "optimizer": pair})
    sf.save(state, tmp_path)
    second = ADAM(model[2].parameters())
    sf.load({"model": model, "optimizer": {"second": second}}, tmp_path, allow_unused=True)
    torch.testing.assert_close(
        second.state_dict()["state"], pair.second.state_dict()["state"], rtol=0, atol=0
    )


class Rewinder:
    """Keeps an earlier state dict of its optimizer, and gives that before the current one."""

    def __init__(self, inner):
        self.inner, self.earlier = inner, None

    def step(self):
        self.earlier = copy.deepcopy(self.inner.state_dict())
        self.inner.step()

    def state_dict(self):
        return {"earlier": self.earlier, "now": copy.deepcopy(self.inner.state_dict())}

    def load_state_dict(self, state_dict):
        self.earlier = state_dict["earlier"]
        self.inner.load_state_dict(state_dict["now"])


def test_an_earlier_state_dict_is_not_taken_for_the_current_one(tmp_path):
    model = two_layers()
    saved, fresh = ({"model": model, "optimizer": Rewinder(ADAM(model.parameters()))} for _ in range(2))
    train_step(saved)
    train_step(saved)
    sf.save(saved, tmp_path)
    sf.load(fresh, tmp_path)
    torch.testing.assert_close(*(each["optimizer"].state_dict() for each in (fresh, saved)), rtol=0, atol=0)


class Scaled(torch.optim.SGD):
    """Its state dict has its momentum and its rate in other units, and says which."""

    def __init__(self, parameters, unit=1):
        super().__init__(parameters, lr=0.01, momentum=0.9)
        self.unit = unit

    def convert(self, state_dict, factor):
        groups = [{**group, "lr": group["lr"] * factor} for group in state_dict["param_groups"]]
        scaled = changed(state_dict, lambda state: {key: item * factor for key, item in state.items()})
        return {**scaled, "param_groups": groups}

    def state_dict(self):
        return {**self.convert(super().state_dict(), self.unit), "unit": self.unit}

    def load_state_dict(self, state_dict):
        self.unit = state_dict["unit"]
        super().load_state_dict(self.convert(state_dict, 1 / self.unit))


@pytest.mark.parametrize("exclude", [None, "optimizer/param_groups"])
@pytest.mark.parametrize(
    "make",
    [lambda parameters: with_hooks(SGD(parameters), *CHANGES["scaled"][1:]), partial(Scaled, unit=4)],
    ids=["hooks", "overrides"],
)
def test_state_that_was_stored_as_held_is_not_converted_back(tmp_path, make, exclude):
    """Release 1.0 stored it so, whatever `state_dict` would have made of it."""
    model = two_layers()
    train_step(saved := {"model": model, "optimizer": SGD(model.parameters())})
    sf.save(saved, tmp_path)
    optimizer = make(model.parameters())
    sf.load({"model": model, "optimizer": optimizer}, tmp_path, exclude=exclude)
    assert optimizer.param_groups[0]["lr"] == 0.01
    for parameter, state in saved["optimizer"].state.items():
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], state["momentum_buffer"])


def test_converted_state_is_known_as_such_after_a_tool_has_renamed_it(tmp_path):
    model = two_layers()
    train_step(saved := {"model": model, "optimizer": Scaled(model.parameters(), unit=4)})
    sf.save(saved, tmp_path / "saved")
    sf.reshard(tmp_path / "saved", tmp_path / "renamed", rename={"optimizer": "sgd"})
    sf.load({"model": model, "sgd": (fresh := Scaled(model.parameters()))}, tmp_path / "renamed")
    torch.testing.assert_close(fresh.state_dict(), saved["optimizer"].state_dict(), rtol=0, atol=0)


def test_load_code_sees_a_plain_optimizers_state_if_its_state_dict_only_adds(tmp_path):
    model = two_layers()
    train_step(saved := {"model": model, "optimizer": SGD(model.parameters())})
    sf.save(saved, tmp_path)
    optimizer, seen = SGD(model.parameters()), []
    optimizer.register_state_dict_post_hook(lambda _, state_dict: {**state_dict, "version": 2})
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: seen.append(state_dict["state"]))
    sf.load({"model": model, "optimizer": optimizer}, tmp_path)
    torch.testing.assert_close(seen, [saved["optimizer"].state_dict()["state"]], rtol=0, atol=0)


def keeping(optimizer, key, item):
    optimizer.item = item
    optimizer.register_state_dict_post_hook(lambda own, state_dict: {**state_dict, key: own.item})
    optimizer.register_load_state_dict_pre_hook(lambda own, state_dict: setattr(own, "item", state_dict[key]))
    return optimizer


@pytest.mark.parametrize(
    ("source", "key"), [("step", "own"), ("step", "extra"), ("export.pt", "own"), ("torch.pt", "extra")]
)
@pytest.mark.parametrize("make", [int, partial(torch.full, (2,))], ids=["number", "tensor"])
def test_further_keys_of_an_optimizer_that_is_saved_without_its_model(tmp_path, make, source, key):
    model = two_layers()
    saved, fresh = (keeping(ADAM(model.parameters()), key, make(number)) for number in (7, 0))
    train_step({"model": model, "optimizer": saved})
    sf.save({"optimizer": saved, "model": {"weight": torch.ones(1)}}, tmp_path / "step")
    sf.export(tmp_path / "step", tmp_path / "export.pt", format="torch", optimizer=True)
    torch.save({"optimizer": saved.state_dict()}, tmp_path / "torch.pt")
    sf.load({"optimizer": fresh}, tmp_path / source)
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_state_of_another_shape_that_the_trainer_keeps_in_adam(tmp_path):
    def make_state():
        model = two_layers()
        return {"model": model, "optimizer": ADAM(model.parameters())}

    def step(state):
        train_step(state)
        for parameter, own in state["optimizer"].state.items():
            own["norms"] = torch.cat([own.get("norms", torch.zeros(0)), parameter.grad.norm()[None]])

    assert_resumes(tmp_path, make_state, step)
