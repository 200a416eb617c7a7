import argparse
import enum

import numpy
import pytest
import torch

import shardfmt as sf


class Phase(enum.Enum):
    TRAIN = 1


def opened(tmp_path, state):
    torch.save(state, tmp_path / "state.pt")
    return sf.open(tmp_path / "state.pt")


@pytest.mark.parametrize(
    ("thing", "named"),
    [
        (argparse.Namespace(lr=1), "argparse.Namespace"),
        (numpy.ma.masked_array([1, 2], [True, False]), "numpy.ma"),
        (numpy.zeros(2, [("x", "f4")]), "numpy's dtype"),
        (torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "_rebuild_qtensor"),
        ({Phase.TRAIN}, "Phase"),
    ],
    ids=["object", "masked", "structured", "quantized", "set"],
)
def test_an_unreadable_object_costs_only_its_own_name(tmp_path, thing, named):
    checkpoint = opened(tmp_path, {"settings": {"lr": 0.5, "more": [7, thing]}, "w": torch.ones(1)})
    assert (checkpoint.values["settings/lr"], checkpoint.values["settings/more/0"]) == (0.5, 7)
    with pytest.raises(sf.UnsupportedError, match=named):
        checkpoint.values["settings/more/1"]
    notices = sf.reshard(checkpoint.path, tmp_path / "ours").notices
    assert [notice.partition(":")[0] for notice in notices] == ["settings/more/1 is left behind"]


def test_an_unreadable_key_costs_only_its_own_item(tmp_path):
    checkpoint = opened(tmp_path, {"m": {Phase.TRAIN: 1, "w": torch.ones(1)}, Phase.TRAIN: 2})
    assert list(checkpoint.tensors) == ["m/w"]
    assert sum("Phase" in notice for notice in sf.verify(checkpoint.path).notices) == 2


def test_optimizers_in_a_list_have_names_before_their_first_step(tmp_path):
    def pair(lr):
        model = torch.nn.Linear(2, 2)
        return model, [torch.optim.SGD([model.weight], lr=lr), torch.optim.Adam([model.bias], lr=2 * lr)]

    model, optimizers = pair(0.5)
    path = opened(tmp_path, {"model": model.state_dict(), "all": [o.state_dict() for o in optimizers]}).path
    model, optimizers = pair(0.1)
    sf.load({"model": model, "all": optimizers}, path)
    assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == [0.5, 1.0]


def test_a_key_that_cannot_be_a_name_is_no_damage(tmp_path):
    checkpoint = opened(tmp_path, {"k" * 5000: torch.ones(1), "w": torch.ones(1)})
    assert list(checkpoint.tensors) == ["model/w"] and "is left behind" in checkpoint.notices[0]
