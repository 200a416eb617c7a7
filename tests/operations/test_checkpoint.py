"""A checkpoint that is opened with no model."""

import numpy
import pytest

import shardfmt as sf


@pytest.mark.parametrize("length", [10, 1 << 20])
def test_a_numpy_array_of_any_size_is_among_the_values(tmp_path, length):
    array = numpy.arange(length, dtype="float64")
    sf.save({"step": 3, "order": array}, tmp_path / "saved")

    values = sf.open(tmp_path / "saved").values

    assert set(values) == {"step", "order"}
    assert type(values["order"]) is numpy.ndarray
    assert numpy.array_equal(values["order"], array)
