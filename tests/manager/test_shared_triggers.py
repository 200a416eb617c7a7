"""Ranks that agree on a triggered save through a real TCPStore."""

import pytest

import shardfmt as sf
from shardfmt.distributed.kv_store import StoreClient
from shardfmt.manager.shared_triggers import SharedTriggers
from tests.distributed.stores import contexts_on, new_host, play, wait_until


@pytest.fixture
def ranks():
    ranks = play(
        contexts_on(new_host(), 3), lambda context: SharedTriggers(context, context.channel.client, 60)
    )
    yield ranks
    for rank in ranks:
        rank.close()


def due_at(triggers, checks):
    """The reasons that fall due in the next checks, by their number among those."""
    answers = {number: triggers.check([]) for number in range(1, checks + 1)}
    return {number: reasons for number, reasons in answers.items() if reasons}


def test_checks_make_no_request_while_nobody_wants_a_save(ranks, monkeypatch):
    monkeypatch.setattr(StoreClient, "request", lambda *_: pytest.fail("a request was made"))
    assert [due_at(rank, 1000) for rank in ranks] == [{}] * 3
    monkeypatch.undo()


def test_a_save_is_booked_for_the_first_check_that_no_rank_has_made(ranks):
    fast, slow, idle = ranks
    assert due_at(fast, 10) == due_at(slow, 2) == {}
    assert slow.check(["signal"]) == slow.check(["signal"]) == set()  # and neither waits for the others
    assert idle.check(["clock"]) == set()
    both = {"signal", "clock"}
    assert (due_at(fast, 20), due_at(slow, 20), due_at(idle, 20)) == ({1: both}, {7: both}, {10: both})


def test_ranks_in_step_save_at_once(ranks):
    assert ranks[2].check(["signal"]) == {"signal"}
    assert [due_at(rank, 3) for rank in ranks[:2]] == [{1: {"signal"}}] * 2


def test_a_rank_that_has_finished_holds_nobody_up_and_cancels_no_save(ranks):
    assert ranks[0].check(["clock"]) == {"clock"}
    ranks[0].close()
    wait_until(lambda: not any(rank._thread.is_alive() for rank in ranks))
    assert [ranks[1].check(["signal"]) for _ in range(3)] == [{"clock"}, set(), set()]


def test_a_vote_names_a_rank_that_is_dead(monkeypatch):
    listen = SharedTriggers._listen
    monkeypatch.setattr(SharedTriggers, "_listen", lambda self: self._context.rank == 0 and listen(self))
    alive, dead = play(
        contexts_on(new_host(), 2), lambda context: SharedTriggers(context, context.channel.client, 60)
    )
    alive._timeout = 0.2
    with pytest.raises(sf.RankError, match="rank 1: no sign of life"):
        alive.check(["signal"])
    assert alive.check([]) == set()
    alive.close()
    dead.close()
