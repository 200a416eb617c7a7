import importlib
import sys

import pytest

from shardfmt.integrations._requirements import importing, require_hooks


@pytest.mark.parametrize("trainer", ["accelerate", "lightning", "nanotron", "torchtitan", "transformers"])
def test_a_missing_trainer_names_its_extra(trainer, monkeypatch):
    for name in ("accelerate", trainer):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{trainer}\]'"):
        importlib.import_module(f"shardfmt.integrations.{trainer}")


def test_a_broken_trainer_is_not_called_missing():
    with pytest.raises(ImportError, match=r"circular import\. It is installed, but"), importing("nanotron"):
        raise ImportError("circular import")


def test_a_missing_hook_is_named_with_a_version_that_has_it():
    class Old:
        def save(self):
            pass

    require_hooks(Old, ["save"], tested="old 2.0")
    for trainer in (Old, Old()):
        with pytest.raises(ImportError, match=r"Old lacks load, rotate, .* old 2\.0"):
            require_hooks(trainer, ["save", "load", "rotate"], tested="old 2.0")
