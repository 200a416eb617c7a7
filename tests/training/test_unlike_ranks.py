"""What one rank saved does not spread to a rank that saved less."""

import torch

import shardfmt as sf
from tests.ranks import run_ranks


class Box:
    def __init__(self, **items):
        self.items = items

    def state_dict(self):
        return dict(self.items)

    def load_state_dict(self, state_dict):
        self.items = state_dict


def trained(rank):
    large = [torch.full((300_000,), float(number)) for number in range(rank + 1)]
    return {
        "best": {"loss": 0.5} if rank == 0 else None,
        "box": Box(
            pending={"sample": 7} if rank == 0 else None,
            filled={"sample": 7} if rank == 1 else None,
            tensors={"sum": torch.ones(2)} if rank == 1 else None,
            queue=large,
        ),
    }


def save_and_resume_twice(rank, folder):
    state = trained(rank)
    for step in ("1", "2"):
        sf.save(state, folder / step)
        state = {"best": None, "box": Box(pending=None, filled={"sample": 0}, tensors=None, queue=[])}
        sf.load(state, folder / step)
        assert state["best"] == trained(rank)["best"]
        torch.testing.assert_close(state["box"].items, trained(rank)["box"].items, rtol=0, atol=0)


def test_none_and_a_shorter_list_come_back_as_this_rank_saved_them(tmp_path):
    run_ranks(2, save_and_resume_twice, tmp_path)
