"""A short, seeded run of tools/fuzz.py."""

from collections import Counter

import pytest

from tools import fuzz

pytestmark = pytest.mark.slow


def _rounds(target, count):
    outcomes = Counter()
    for seed in range(count):
        try:
            outcomes[fuzz.run_round(target, seed)] += 1
        except Exception as error:
            error.add_note(f"python -m tools.fuzz --target {target} --first {seed} --count 1")
            raise
    return outcomes


@pytest.mark.parametrize(("target", "count"), [("own", 300), ("foreign", 150)])
def test_changed_checkpoints_read_correctly_or_are_refused(target, count):
    outcomes = _rounds(target, count)
    # Changes reach both sides of the checks.
    assert min(outcomes["refused"], outcomes["verified"]) > count // 20


def test_changed_coded_files_read_as_the_second_reader_reads_them_or_are_refused():
    outcomes = _rounds("coded", 200)
    assert min(outcomes["refused"], outcomes["opened"], outcomes["verified"]) > 10


def test_the_fuzzer_notices_when_the_two_readers_disagree(monkeypatch):
    """One of them now decodes any frame as zeros."""
    monkeypatch.setattr("tools.second_reader.decompress", lambda frame, size: bytes(size))
    with pytest.raises(fuzz.Wrong, match="verify gives True"):
        _rounds("coded", 200)


def test_the_fuzzer_notices_a_missing_check(monkeypatch):
    monkeypatch.setattr("shardfmt.format.placements.pick", lambda table, index, what: table[index])
    with pytest.raises((IndexError, TypeError, fuzz.Wrong)):
        _rounds("own", 300)


def test_the_fuzzer_notices_an_error_that_a_job_has_wrapped(monkeypatch):
    monkeypatch.setattr("shardfmt.operations.verify.hint_fault", lambda *_: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        _rounds("own", 300)


def test_the_fuzzer_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr("shardfmt.engine.read.requests.scatter", lambda *_: None)
    with pytest.raises(fuzz.Wrong):
        _rounds("own", 300)
