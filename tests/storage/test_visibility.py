from types import SimpleNamespace

import pytest

from shardfmt.storage import open_store, visibility
from shardfmt.storage.activity import on_activity
from tests.storage.test_contract import put


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(visibility, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    return clock


def test_the_wait_outlasts_a_cache_of_a_minute_and_shows_life_meanwhile(clock):
    signs = [0.0]
    with on_activity(lambda: signs.append(clock.now)):
        assert visibility.wait_until_visible(lambda: clock.now > 60, timeout=600)
    assert clock.now - signs[-1] <= 1 and len(signs) >= 60


def test_files_that_never_show_at_their_size_are_named_within_half_the_timeout(clock, tmp_path):
    store = open_store(tmp_path)
    put(store, "data/whole", b"123")
    put(store, "data/short", b"1")
    sizes = {"whole": 3, "short": 3, "absent": 0}
    assert visibility.wait_for_files(store, "data", sizes, timeout=8) == ["short", "absent"]
    assert clock.now == pytest.approx(4)
