"""Keeps the pickles of release 1.0 loadable, although they name private modules that have since moved.

A pickle refers to a class by its module and name. For each such module, this file supplies a stand-in that
finds the class in its present home.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

# The modules that no longer exist. The two that became packages call `find_moved` themselves.
_REMOVED_MODULES = (
    "engine.job",
    "engine.meter",
    "format.groups",
    "format.progress",
    "storage.cloud_config",
    "training.random_state",
    "training.saving",
    "training.wrappers",
)

# Today's module for each private name that those pickles hold. The package itself knows the public ones.
_PRIVATE_NAMES = {
    "Annotation": "training.state.wrappers",
    "CloudStore": "storage.cloud.store",
    "_Generators": "training.state.random_state",
    "_rebuild": "storage.cloud.config",
    "connect": "storage.cloud.config",
}


def find_moved(module: str, name: str) -> object:
    """Return what release 1.0 had as `name` in `module`. This serves as that module's `__getattr__`."""
    package = import_module("shardfmt")
    if name in _PRIVATE_NAMES:
        return getattr(import_module(f"shardfmt.{_PRIVATE_NAMES[name]}"), name)
    if name in package.__all__ and name[0].isupper():  # only classes, since `open` is also a submodule
        return getattr(package, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def register_removed_modules() -> None:
    """Make each removed module importable. Nothing else is imported until a pickle asks for a name."""
    for name in _REMOVED_MODULES:
        module = ModuleType(f"shardfmt.{name}")
        vars(module)["__getattr__"] = partial(find_moved, module.__name__)
        sys.modules[module.__name__] = module
