"""Every public function and class explains itself, with an example that runs."""

import dataclasses
import doctest
import inspect

import pytest
import torch

import shardfmt as sf

PUBLIC = [name for name in sf.__all__ if not inspect.isclass(getattr(sf, name))] + [
    name
    for name in sf.__all__
    if inspect.isclass(getattr(sf, name)) and not issubclass(getattr(sf, name), Exception)
]


def docstrings(name):
    """The docstring of a public name, and those of its public methods."""
    thing = getattr(sf, name)
    yield name, inspect.getdoc(thing)
    if not inspect.isclass(thing):
        return
    fields = {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
    for member, value in inspect.getmembers(thing):
        is_ours = str(getattr(getattr(value, "fget", value), "__module__", "")).startswith("shardfmt")
        if not member.startswith("_") and member not in fields and is_ours:
            yield f"{name}.{member}", inspect.getdoc(value)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    found = dict(docstrings(name))
    assert [member for member, text in found.items() if not text] == []
    assert "Example:" in found[name] and ">>> " in found[name]
    if not inspect.isclass(getattr(sf, name)):
        assert "Returns:" in found[name] and "Raises:" in found[name]


@pytest.mark.parametrize("name", [*PUBLIC, "CheckpointError"])
def test_the_examples_run(name, tmp_path, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for member, text in docstrings(name):
        (tmp_path / member).mkdir()
        monkeypatch.chdir(tmp_path / member)
        test = doctest.DocTestParser().get_doctest(text or "", {"sf": sf, "torch": torch}, member, None, 0)
        assert runner.run(test).failed == 0
