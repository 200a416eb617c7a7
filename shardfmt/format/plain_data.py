"""Ordinary Python objects as plain data: enums, dataclasses, named tuples, namespaces and configs.

A checkpoint never names a class to import. Such an object is stored as the data that it holds, and a load
puts that data back into the type that the live state has.
"""

import dataclasses
import enum
import io
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from shardfmt.errors import UsageError

NOT_PLAIN: Any = object()
SCALARS = frozenset({int, float, str, bool, bytes, type(None)})


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_record(value: object) -> bool:
    """Whether it is nothing but named attributes: a dataclass, or a namespace such as argparse's."""
    if dataclasses.is_dataclass(value):
        return not isinstance(value, type | Mapping)
    argparse = sys.modules.get("argparse")
    return isinstance(value, SimpleNamespace) or (
        argparse is not None and isinstance(value, argparse.Namespace)
    )


def is_omegaconf(value: object) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(value, omegaconf.Container)


def is_local_path(value: object) -> bool:
    """Whether it is a path that `pathlib.Path` holds unchanged. That would take a slash out of `gs://a`."""
    return isinstance(value, PurePath) and str(Path(str(value))) == str(value)


def attributes_of(record: Any) -> dict[str, Any]:
    """The fields of a record, and any attributes that it has gained since it was made."""
    names = [field.name for field in dataclasses.fields(record)] if dataclasses.is_dataclass(record) else []
    fields = {name: getattr(record, name) for name in names if hasattr(record, name)}
    return {**fields, **getattr(record, "__dict__", {})}


def plain_form(value: Any) -> Any:
    """The data that an object holds, one level deep, or NOT_PLAIN if it is no such object."""
    if isinstance(value, enum.Enum):
        return value.value if _is_simple(value.value) else value.name
    if is_omegaconf(value):
        return _resolved_config(value)
    if is_record(value):
        return attributes_of(value)
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if _hides_attributes(value):
        return NOT_PLAIN
    if isinstance(value, Mapping):
        return dict(value)
    for kind in (tuple, list, set, frozenset):
        if isinstance(value, kind):
            return kind(value)
    return NOT_PLAIN


def _is_simple(value: object) -> bool:
    return type(value) in SCALARS or (type(value) is tuple and all(map(_is_simple, value)))


def _hides_attributes(value: Any) -> bool:
    """Whether a subclass of a container has state beside its items, which plain data would lose."""
    if not isinstance(value, dict | list | tuple | set):
        return False
    names = [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
    return any(not isinstance(value, dict) or name not in value for name in names)


def _resolved_config(config: Any) -> Any:
    """Interpolations are stored as their results, so that a load never has to run a resolver."""
    omegaconf = sys.modules["omegaconf"]
    try:
        return omegaconf.OmegaConf.to_container(config, resolve=True)
    except omegaconf.errors.OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"its config cannot be resolved ({reason}); pass OmegaConf.to_container(config)"
        ) from None


def behaves_differently(value: object) -> bool:
    """Whether code that expects this object would fail on its plain form."""
    if isinstance(value, enum.Enum | io.BytesIO | PurePath):
        return True
    return is_record(value) or is_named_tuple(value) or is_omegaconf(value)
