"""Loaders and containers of data go on as in an unbroken run."""

import itertools

import pytest
import torch
from tensordict import TensorDict
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardfmt as sf


def loader_of_nodes():
    return nodes.Loader(nodes.Batcher(nodes.IterableWrapper(range(40)), 2))


def shuffling_loader():
    generator = torch.Generator().manual_seed(3)
    return StatefulDataLoader(range(40), batch_size=2, shuffle=True, generator=generator, collate_fn=list)


class Holder:
    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"loader": self.loader.state_dict()}

    def load_state_dict(self, state_dict):
        self.loader.load_state_dict(state_dict["loader"])


@pytest.mark.parametrize("wrap", [lambda loader: loader, Holder, sf.PerRank])
@pytest.mark.parametrize("make", [loader_of_nodes, shuffling_loader])
def test_a_loader_goes_on_with_the_next_batch(tmp_path, make, wrap):
    stopped, resumed = make(), make()
    seen = list(itertools.islice(stopped, 3))
    sf.save({"data": wrap(stopped)}, tmp_path)
    sf.load({"data": wrap(resumed)}, tmp_path)
    assert seen + list(resumed) == list(make())


class Storage:
    """Has no tensors until the first items come, as a replay buffer."""

    def __init__(self, items=None):
        self.items = items

    def state_dict(self):
        return {"items": {} if self.items is None else self.items.state_dict()}

    def load_state_dict(self, state_dict):
        self.items = TensorDict().load_state_dict(state_dict["items"], strict=False)


def test_a_tensordict_that_is_made_by_the_load_has_its_batch_size(tmp_path):
    saved, fresh = (
        Storage(TensorDict({"x": torch.randn(5, 2), "next": {"x": torch.randn(5)}}, [5])),
        Storage(),
    )
    sf.save({"storage": saved}, tmp_path)
    sf.load({"storage": fresh}, tmp_path)
    assert fresh.items.batch_size == (5,)
    assert (fresh.items == saved.items).all()
