"""The keywords that a manager passes on."""

import inspect

import pytest
import torch

import shardfmt as sf
from shardfmt.manager.options import AverageKeywords, RestoreKeywords, StepSaveKeywords
from tests.manager.runs import state_at


@pytest.mark.parametrize(
    ("keywords", "function", "left_out"),
    [
        (StepSaveKeywords, sf.save, {"overwrite", "group", "node_local"}),
        (RestoreKeywords, sf.load, {"group"}),
        (AverageKeywords, sf.average, set()),
    ],
)
def test_an_editor_is_shown_every_keyword_of_the_function_behind(keywords, function, left_out):
    parameters = inspect.signature(function).parameters.values()
    names = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert set(keywords.__annotations__) == names - left_out


@pytest.mark.parametrize(
    ("option", "advice"),
    [("overwrite", "new folder"), ("group", "CheckpointManager$"), ("metdata", "metadata")],
)
@pytest.mark.parametrize("method", ["save", "finish", "snapshot"])
def test_a_keyword_that_a_save_does_not_take_is_refused(root, method, option, advice):
    with pytest.raises(sf.UsageError, match=f"CheckpointManager.{method} has no option '{option}'.*{advice}"):
        getattr(sf.CheckpointManager(root), method)(1, state_at(1), **{option: True})
    assert not root.exists()


@pytest.mark.parametrize("method", ["restore", "restore_or_initialize", "rollback"])
def test_a_misspelt_keyword_is_refused_on_a_fresh_run_too(root, method):
    with pytest.raises(sf.UsageError, match="no option 'strict'"):
        getattr(sf.CheckpointManager(root), method)(state_at(1), strict=False)


def test_compress_is_the_default_of_each_save(root):
    manager = sf.CheckpointManager(root, compress=True)
    state = {"w": torch.zeros(1 << 16)}
    assert manager.save(1, state).bytes_written < 1 << 17
    assert manager.save(2, state, compress=False).bytes_written > 1 << 18
    assert manager.restore({"w": torch.ones(1 << 16)}, 1) == 1
