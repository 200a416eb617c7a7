"""Puts loaded plain data back into the types that the live state has, such as its enums and dataclasses."""

import contextlib
import copy
import dataclasses
import enum
import io
import re
import sys
import types
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Mapping, MutableMapping
from pathlib import Path, PurePath
from typing import Any

import torch

from shardfmt.format.plain_data import (
    NOT_PLAIN,
    SCALARS,
    attributes_of,
    is_named_tuple,
    is_omegaconf,
    is_record,
    plain_form,
)
from shardfmt.format.strict_json import short_repr
from shardfmt.format.training_metadata import TrainingMetadata
from shardfmt.training.state.keys import child_name, is_integer_text, plain_key

_SEQUENCES = (list, tuple, deque, set, frozenset)
_MOST_LISTED = 100  # the keys of one dict that a report names
_INTERPOLATION = re.compile(r"(\\*)\$\{")


class TypeRestorer:
    """Converts one loaded value, and keeps what a report must say of it. It changes no live object.

    Data takes a live type only where an object of that type would be saved as this very data.
    `saved_classes` are those that the value held when it was saved. With `text_keys`, the source has turned
    integer keys into text, as DCP does.
    """

    def __init__(self, saved_classes: Container[str] = (), text_keys: bool = False) -> None:
        self._saved_classes, self._text_keys = saved_classes, text_keys
        self.problems: list[tuple[str, str]] = []
        self.misfits: list[tuple[str, str]] = []
        """Data that is no value of the live type, and so stays as it was saved."""
        self.defaults: list[str] = []
        """Fields that were not saved, and keep their current value."""
        self.dropped: list[str] = []
        """Keys of live dicts that were not saved."""
        self.known_keys: set[str] = set()
        """Dicts whose live keys show whether the saved ones are integers or text."""
        self.classes: set[str] = set()
        """The names of the classes that it has made."""

    def restore(self, name: str, saved: Any, live: Any) -> Any:
        """`saved` in the types that `live` has at the same places. Elsewhere it stays as it is."""
        if saved is None or type(live) in SCALARS or isinstance(saved, TrainingMetadata):
            return saved
        if isinstance(live, torch.dtype) and isinstance(saved, str):  # one that the format has no code for
            return self._dtype(name, saved)
        if isinstance(live, enum.Enum):
            return self._member(name, saved, type(live))
        if isinstance(live, io.BytesIO) and type(saved) is bytes:
            self.classes.add("BytesIO")
            return io.BytesIO(saved)
        if isinstance(live, PurePath) and isinstance(saved, str | Path):
            return self._path(name, saved, type(live))
        if is_omegaconf(live):
            return self._config(name, saved, live)
        if is_record(live) and type(saved) is dict:
            return self._record(name, saved, copy.copy(live))
        if isinstance(live, Mapping) and isinstance(saved, dict):
            return self._mapping(name, saved, live)
        if isinstance(live, _SEQUENCES) and type(saved) in _SEQUENCES:
            return self._sequence(name, saved, live)
        if type(saved) in (str, int, float) and isinstance(live, type(saved)) and not _is_numpy(live):
            return type(saved).__new__(type(live), saved)
        return saved

    def _member(self, name: str, saved: Any, kind: type[enum.Enum]) -> Any:
        if (member := _member_saved_as(saved, kind)) is None:
            return self._misfit(name, saved, kind)
        self.classes.add(kind.__qualname__)
        return member

    def _dtype(self, name: str, saved: str) -> Any:
        dtype = vars(torch).get(saved.removeprefix("torch."))
        if not isinstance(dtype, torch.dtype) or str(dtype) != saved:
            return self._misfit(name, saved, torch.dtype)
        self.classes.add("dtype")
        return dtype

    def _path(self, name: str, saved: str | Path, kind: type[PurePath]) -> Any:
        """Only a class of another library, or of another system, has anything to add to what was saved."""
        if kind in (type(Path()), type(PurePath())):
            return saved
        path = kind(str(saved))
        if str(path) != str(saved):
            return self._misfit(name, saved, kind)
        self.classes.add(kind.__qualname__)
        return path

    def _misfit(self, name: str, saved: Any, kind: type, reason: str = "") -> Any:
        reason = reason or f"saved as {short_repr(saved)}, which is no {kind.__qualname__}"
        class_has_changed = kind.__qualname__ in self._saved_classes
        (self.problems if class_has_changed else self.misfits).append((name, reason))
        return saved

    def _record(self, name: str, saved: dict[str, Any], record: Any) -> Any:
        """Set the attributes of `record`, which is a new object."""
        kind = type(record)
        current, annotations = attributes_of(record), annotations_of(kind)
        if strays := [key for key in saved if not takes_attribute(record, key, current)]:
            reason = f"saved with {short_repr(strays[0])}, but a {kind.__qualname__} has no such field"
            return self._misfit(name, saved, kind, reason)
        self.classes.add(kind.__qualname__)
        self.defaults += [child_name(name, key) for key in current if key not in saved]
        for key, item in saved.items():
            full = child_name(name, key)
            item = self.restore(full, item, current.get(key))
            object.__setattr__(record, key, self.annotated(full, item, annotations.get(key)))
        return record

    def annotated(self, name: str, saved: Any, annotation: Any) -> Any:
        """A field's annotation gives the type where its live value cannot, being None or empty."""
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin in (typing.Union, types.UnionType):
            choices = [each for each in arguments if each is not type(None)]
            return self.annotated(name, saved, choices[0]) if len(choices) == 1 else saved
        if type(saved) is dict and origin is dict and len(arguments) == 2:
            return {
                self.annotated(name, key, arguments[0]): self.annotated(name, item, arguments[1])
                for key, item in saved.items()
            }
        if type(saved) is origin and arguments[1:] in ((), (...,)) and origin in (list, tuple, set):
            return origin(self.annotated(name, item, next(iter(arguments), None)) for item in saved)
        if not isinstance(annotation, type) or origin is not None or saved is None:
            return saved
        if issubclass(annotation, enum.Enum) and not isinstance(saved, annotation):
            if _member_saved_as(saved, annotation) is not None:  # nothing makes a field obey its annotation
                return self._member(name, saved, annotation)
        elif dataclasses.is_dataclass(annotation) and type(saved) is dict:
            if saved.keys() >= {field.name for field in dataclasses.fields(annotation)}:
                return self._record(name, saved, object.__new__(annotation))
        elif type(saved) is tuple and len(getattr(annotation, "_fields", ())) == len(saved) > 0:
            self.classes.add(annotation.__qualname__)
            return annotation(*saved)
        return saved

    def _mapping(self, name: str, saved: dict[Any, Any], live: Mapping[Any, Any]) -> Any:
        keys = self.keys(name, list(saved), live)
        example = example_of(live.values())
        items = {}
        for key, item in zip(keys, saved.values(), strict=True):
            current = live[key] if key in live else example  # noqa: SIM401  (`get` may be overridden)
            if key not in live and type(item) is dict and getattr(live, "default_factory", None):
                current = live.default_factory()  # type: ignore[attr-defined]
            if type(current) not in SCALARS:
                item = self.restore(child_name(name, key), item, current)
            items[key] = item
        gone = [key for key in live if key not in items]
        self.dropped += (
            [child_name(name, key) for key in gone] if len(gone) <= _MOST_LISTED else [f"{name}/*"]
        )
        if type(saved) is not dict:
            return type(saved)(items)
        if type(live) is defaultdict:
            self.classes.add("defaultdict")
        return items if type(live) is OrderedDict else mapping_like(live, items)

    def keys(self, name: str, saved: list[Any], live: Mapping[Any, Any]) -> list[Any]:
        """The saved keys of a dict, in the type that the live keys have."""
        kinds = set(map(type, live))
        if live:
            self.known_keys.add(name)
        if kinds == {int} and saved and all(map(is_integer_text, saved)):
            if self._text_keys:
                return [int(key) for key in saved]
            self._misfit(name, saved, int, "saved with text as keys, where it has integers now")
        if kinds <= SCALARS:
            return saved
        own, example = {plain_key(key): key for key in live}, example_of(live)
        return [own[key] if key in own else self.restore(name, key, example) for key in saved]

    def _sequence(self, name: str, saved: Any, live: Any) -> Any:
        items = list(saved)
        if not set(map(type, live)) <= SCALARS:
            example = example_of(live)
            current = [] if isinstance(live, set | frozenset) else list(live)
            current += [example] * (len(items) - len(current))
            items = [
                self.restore(f"{name}/{index}", item, current[index]) for index, item in enumerate(items)
            ]
        if is_named_tuple(live) and type(saved) in (tuple, list):
            if len(items) != len(live):
                reason = f"saved with {len(items)} items, but it has {len(live)} fields"
                return self._misfit(name, saved, type(live), reason)
            self.classes.add(type(live).__qualname__)
            return live._make(items)
        if type(saved) is list and type(live) is not list and isinstance(live, list):
            made = copy.copy(live)
            made[:] = items
            return made
        return deque(items, saved.maxlen) if type(saved) is deque else type(saved)(items)

    def _config(self, name: str, saved: Any, live: Any) -> Any:
        if type(saved) is not (dict if isinstance(live, Mapping) else list):
            return saved
        self.classes.update(("DictConfig", "ListConfig"))
        config = copy.deepcopy(live)
        try:
            _fill_config(config, saved)
        except sys.modules["omegaconf"].errors.OmegaConfBaseException as error:
            self.problems.append((name, str(error).partition("\n")[0]))
        return config


def _member_saved_as(saved: Any, kind: type[enum.Enum]) -> enum.Enum | None:
    """An enum also takes `True` for 1, a name for a value, and whatever its `_missing_` allows."""
    candidates = list(kind.__members__.values())
    with contextlib.suppress(ValueError, TypeError):
        candidates.insert(0, kind(saved))  # flags combine into members that are not listed
    for member in candidates:
        plain = plain_form(member)
        if type(plain) is type(saved) and plain == saved:
            return member
    return None


def mapping_like(live: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A new mapping with these items, and with the class of `live` and what else that carries."""
    if type(live) is dict or not isinstance(live, MutableMapping):
        return items
    made = copy.copy(live)
    made.clear()
    for key, item in items.items():  # a Counter's `update` would add
        made[key] = item
    return made


def update_in_place(live: Any, loaded: Any) -> Any:
    """Give a mutable record or config the content of `loaded`, since the trainer holds references to it.

    Returns what belongs in the state: `live` if that was done, and else `loaded`.
    """
    if type(live) is not type(loaded) or live is loaded:
        return loaded
    if is_omegaconf(live):
        _fill_config(live, plain_form(loaded))
        return live
    if not is_record(live) or is_frozen(live):
        return loaded
    current = attributes_of(live)
    for key, item in attributes_of(loaded).items():
        object.__setattr__(live, key, update_in_place(current.get(key, NOT_PLAIN), item))
    return live


def is_frozen(record: object) -> bool:
    return bool(getattr(getattr(record, "__dataclass_params__", None), "frozen", False))


def takes_attribute(record: Any, key: object, current: Mapping[str, Any]) -> bool:
    """A checkpoint may add an attribute, but never replace a method or anything else of the class."""
    if key in current or key in getattr(record, "__dataclass_fields__", ()):
        return True
    return isinstance(key, str) and hasattr(record, "__dict__") and not hasattr(type(record), key)


def _is_numpy(value: object) -> bool:
    return type(value).__module__ == "numpy"


def example_of(items: Iterable[Any]) -> Any:
    """One of the items if all have the same type. It stands for those that the live state lacks."""
    listed = list(items)
    if len(set(map(type, listed))) == 1 and not isinstance(listed[0], dict | list | deque):
        return listed[0]
    return None


def annotations_of(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind)
    except (NameError, TypeError):  # they name something that is not importable from here
        return {}


def _fill_config(config: Any, saved: Any) -> None:
    """Interpolations come second, so that those stay which give the saved value by themselves."""
    _fill_config_nodes(config, saved, interpolations=False)
    _fill_config_nodes(config, saved, interpolations=True)


def _fill_config_nodes(config: Any, saved: Any, interpolations: bool) -> None:
    omegaconf = sys.modules["omegaconf"]
    is_dict = isinstance(saved, dict)
    with omegaconf.flag_override(config, ["struct", "readonly"], False):
        present = list(config.keys()) if is_dict else list(range(len(config)))
        wanted = saved if is_dict else dict(enumerate(saved))
        for key in reversed(present):
            if key not in wanted:
                del config[key]
        for key, item in wanted.items():
            if key not in present and not is_dict:
                config.append(_literal(item))
            elif key not in present or omegaconf.OmegaConf.is_missing(config, key):
                config[key] = _literal(item)
            elif omegaconf.OmegaConf.is_interpolation(config, key):
                if interpolations and config[key] != item:
                    config[key] = _literal(item)
            elif is_omegaconf(config[key]) and type(item) is (
                dict if isinstance(config[key], Mapping) else list
            ):
                _fill_config_nodes(config[key], item, interpolations)
            elif isinstance(config[key], enum.Enum):
                config[key] = _literal(TypeRestorer().restore("", item, config[key]))
            else:
                config[key] = _literal(item)


def _literal(item: Any) -> Any:
    """Saved text must not become an interpolation, which would run the trainer's resolvers on it."""
    if type(item) is dict:
        return {key: _literal(each) for key, each in item.items()}
    if type(item) is list:
        return [_literal(each) for each in item]
    if type(item) is str:
        return _INTERPOLATION.sub(lambda match: 2 * match[1] + "\\${", item)
    return item
