"""Lets optimizer state follow its parameters into another model layout.

A tensor with its parameter's shape is fused and reordered as the parameter is. A step count or a group's
settings cannot be fused, so those of the parts must be equal.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from shardfmt.engine.read.source import Request, Source
from shardfmt.errors import MismatchError, list_some
from shardfmt.format.catalogue import Blob, InlineValue, TensorInfo, UnreadableValue, Value
from shardfmt.format.names import escape
from shardfmt.format.optimizers import GROUPS, STATE, below, state_entries
from shardfmt.format.param_groups import TAG
from shardfmt.format.strict_json import Json, dumps
from shardfmt.interop.families.convert import StoredModel
from shardfmt.interop.families.layouts import ModelLayout
from shardfmt.interop.families.view import renamed
from shardfmt.interop.models.find import FoundModel
from shardfmt.layout.layout import whole_layout


def convert_optimizers(
    source: Source,
    model: FoundModel,
    layout: ModelLayout,
    like: FoundModel,
    tensors: dict[str, TensorInfo],
    values: dict[str, Value],
) -> None:
    """Change `tensors` and `values`, the contents of `source`, for the parameters as `layout` has them.

    What cannot be converted becomes an unreadable value, which fails only a load that asks for it.
    """
    converter = _StateConverter(source, model, layout, like)
    failures = {}
    for optimizer, state in _states_by_optimizer(source, model).items():
        try:
            converted = converter.convert_state(state)
        except MismatchError as error:
            failures[below(optimizer, GROUPS)] = UnreadableValue(str(error))
            continue
        for name in (name for by_key in state.values() for name in by_key.values()):
            tensors.pop(name, None)
            values.pop(name, None)
        for (parameter, kind), item in converted.items():
            name = below(optimizer, f"{STATE}/{escape(parameter)}/{kind}")
            if isinstance(item, TensorInfo):
                tensors[name] = renamed(item, name)  # so that parts which share a step count are not tied
            else:
                values[name] = item

    # The groups of an optimizer, and the lists of its scheduler, name their parameters.
    for name, value in list(values.items()):
        if isinstance(value, InlineValue | Blob) and TAG.encode() in dumps(tree := source.tree(value)):
            try:
                values[name] = InlineValue(converter.convert_groups(tree))
            except MismatchError as error:
                values[name] = UnreadableValue(str(error))
    values.update(failures)


def _states_by_optimizer(source: Source, model: FoundModel) -> dict[str, dict[str, dict[str, str]]]:
    """The names of the model's state: by optimizer, by kind such as `exp_avg`, and by key in the layout."""
    keys = {
        escape(model.outer_key(key)): key for key in model.stored.assemblies.keys() | model.stored.other_parts
    }
    found: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for name, state in state_entries(source.catalogue).items():
        if state.parameter in keys and not state.flat:
            found[state.optimizer][state.path][keys[state.parameter]] = name
    return found


class _StateConverter:
    """Converts what is kept for each parameter of one model to one other layout."""

    def __init__(self, source: Source, model: FoundModel, layout: ModelLayout, like: FoundModel) -> None:
        self._source = source
        self._model = model
        self._layout = layout
        self._like = like
        self._origins = model.stored.in_layout(layout).origins
        self._successors: defaultdict[str, list[str]] = defaultdict(list)
        for key, origins in self._origins.items():
            for origin in origins:
                self._successors[model.outer_key(origin)].append(key)

    def convert_state(
        self, state: Mapping[str, Mapping[str, str]]
    ) -> dict[tuple[str, str], TensorInfo | Value]:
        """From the names of one optimizer's state to that state, by new parameter and kind."""
        converted: dict[tuple[str, str], TensorInfo | Value] = {}
        for kind, names in state.items():
            for key, item in self._convert_kind(kind, names).items():
                converted[self._like.outer_key(key), kind] = item
        return converted

    def _convert_kind(self, kind: str, names: Mapping[str, str]) -> Mapping[str, TensorInfo | Value]:
        catalogue, stored = self._source.catalogue, self._model.stored
        keys = [key for key, origins in self._origins.items() if any(origin in names for origin in origins)]
        for key in keys:
            if absent := [origin for origin in self._origins[key] if origin not in names]:
                raise self._cannot_fuse(key, f"{list_some(absent, 3)} has no {kind}")

        shaped = {
            key: tensor for key, name in names.items() if (tensor := catalogue.tensor(name)) and tensor.shape
        }
        if shaped:
            converted = StoredModel(stored.architecture, stored.layout, shaped).in_layout(self._layout)
            if unfit := [key for key in keys if key not in converted.tensors]:
                raise self._cannot_fuse(unfit[0], f"their {kind} does not have the parameter's shape")
            return converted.tensors

        fused = [self._origins[key] for key in keys if len(self._origins[key]) > 1]
        contents = self._read_scalars(names[origin] for origins in fused for origin in origins)
        scalars: dict[str, TensorInfo | Value] = {}
        for key in keys:
            old_names = [names[origin] for origin in self._origins[key]]
            if len({contents.get(name) for name in old_names}) > 1:
                raise self._cannot_fuse(key, f"their {kind} differs")
            scalars[key] = catalogue.tensor(old_names[0]) or catalogue.values[old_names[0]]
        return scalars

    def _read_scalars(self, names: Iterable[str]) -> dict[str, Hashable]:
        """Something for each name that is equal only if the values are."""
        catalogue = self._source.catalogue
        contents: dict[str, Hashable] = {}
        requests = {}
        for name in names:
            value = catalogue.values.get(name)
            if tensor := catalogue.tensor(name):
                requests[name] = Request(tensor, whole_layout(()), memoryview(bytearray(tensor.nbytes)))
            elif isinstance(value, InlineValue | Blob):
                contents[name] = dumps(self._source.tree(value))
            else:
                contents[name] = name
        self._source.read(requests.values())
        return contents | {name: bytes(request.target) for name, request in requests.items()}

    def convert_groups(self, tree: Json) -> Json:
        """An encoded value with the new parameters in each of its per-group lists."""
        if isinstance(tree, list):
            return [self.convert_groups(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        if TAG not in tree:
            return {key: self.convert_groups(item) for key, item in tree.items()}

        groups = []
        settings: dict[str, Json] = {}
        for group in tree[TAG]:
            parameters = []
            for parameter in (new for old in group["parameters"] for new in self._new_parameters(old)):
                if parameter not in settings:
                    settings[parameter] = group["value"]
                    parameters.append(parameter)
                elif settings[parameter] != group["value"]:
                    raise self._cannot_fuse(parameter, "their groups have different settings")
            if parameters or not group["parameters"]:
                groups.append({**group, "parameters": parameters})
        return {TAG: groups}

    def _new_parameters(self, parameter: str) -> list[str]:
        if parameter not in self._successors:
            return [parameter]
        return [self._like.outer_key(key) for key in self._successors[parameter]]

    def _cannot_fuse(self, key: str, reason: str) -> MismatchError:
        return MismatchError(f"{key} is made of other parameters in the checkpoint, and {reason}")
