"""How errors and warnings reach the user."""

import argparse

import pytest

import shardfmt as sf


def test_a_warning_points_at_the_callers_line(tmp_path):
    manager = sf.CheckpointManager(tmp_path, keep_best=1, metric="loss")
    with pytest.warns(sf.CheckpointWarning) as caught:
        manager.save(1, {"args": argparse.Namespace(seed=1)})  # without its metric
        manager.restore({"args": None})  # without its class
        sf.load({"args": None}, tmp_path)
    assert [warning.filename for warning in caught] == [__file__] * 3
