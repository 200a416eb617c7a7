import warnings

import pytest

from shardfmt import CheckpointWarning


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", CheckpointWarning)
        yield


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"
