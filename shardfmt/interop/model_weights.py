"""Finds a model's weights among all that a checkpoint holds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import Catalogue, TensorInfo
from shardfmt.format.names import ancestors, branches, is_under, split_name
from shardfmt.format.optimizers import MODEL_KEYS, optimizer_names, parameter_weights


class Weights(NamedTuple):
    """A model's tensors, by their names within the model. A tied tensor is here under each of its names."""

    names: dict[str, str]
    """The name that each has in the catalogue."""
    tensors: dict[str, TensorInfo]

    def left_behind(self, catalogue: Catalogue, kept: Iterable[str] = ()) -> Iterator[str]:
        """Notices of what else the checkpoint has, besides `kept`, and of weights that it lacks."""
        taken = {*self.names.values(), *kept}
        entered = branches(taken)
        # Of each name, only the outermost container from which nothing is taken is worth mentioning.
        outermost = [
            min({name, *ancestors(name)} - entered, key=len)
            for name in catalogue.names()
            if name not in taken
        ]
        if outermost:
            yield f"only the weights are taken; left behind: {list_some(dict.fromkeys(outermost))}"
        if catalogue.omitted:
            yield f"the source was saved without the frozen {list_some(catalogue.omitted, 3)}"


def find_weights(source: Source) -> Weights:
    """The tensors under the outermost key that names a model, or else all that belong to no optimizer."""
    root, tensors = _find(source.catalogue)
    if not tensors:
        raise UsageError(f"{source.store.url()} holds no weights")
    names: dict[str, str] = {}
    for name in tensors:
        key = _key(name, root)
        if names.setdefault(key, name) != name:
            raise UsageError(f"{names[key]} and {name} would both be the parameter {key}")
    return Weights(names, {key: tensors[name] for key, name in names.items()})


def frozen_keys(catalogue: Catalogue) -> list[str]:
    """The names, within the model, of the frozen weights that were left out when it was saved."""
    root = weights_root(catalogue)
    return [_key(name, root) for name in catalogue.omitted if not root or is_under(name, [root])]


def _key(name: str, root: str) -> str:
    return ".".join(split_name(name.removeprefix(f"{root}/") if root else name))


def weights_root(catalogue: Catalogue) -> str:
    """The name of the container that holds the weights. It is empty if they lie at the top level."""
    return _find(catalogue)[0]


def _find(catalogue: Catalogue) -> tuple[str, dict[str, TensorInfo]]:
    of_optimizers = optimizer_names(catalogue)
    tensors = {}
    for name in catalogue.names():
        if name not in of_optimizers and (tensor := catalogue.tensor(name)):
            tensors[name] = tensor
    if not tensors:
        return "", {}

    root = _model_root(tensors)
    if root is None and _trains_top_level_tensors(catalogue):
        # torchtitan puts the model's state dict at the top level, and the rest of its state beside that.
        return "", {name: tensor for name, tensor in tensors.items() if "/" not in name}
    if root is None:
        root = _common_root(list(tensors))
    return root, {name: tensor for name, tensor in tensors.items() if not root or is_under(name, [root])}


def _model_root(names: Iterable[str]) -> str | None:
    """The outermost container whose key names a model, if there is exactly one."""
    by_rank: dict[tuple[int, int], list[str]] = {}
    for branch in branches(names):
        key = branch.rpartition("/")[2]
        if key in MODEL_KEYS:
            by_rank.setdefault((branch.count("/"), MODEL_KEYS.index(key)), []).append(branch)
    best = by_rank[min(by_rank)] if by_rank else []
    return best[0] if len(best) == 1 else None


def _trains_top_level_tensors(catalogue: Catalogue) -> bool:
    trained = [name for weights in parameter_weights(catalogue).values() for name in weights.values()]
    return bool(trained) and all("/" not in name for name in trained)


def _common_root(names: list[str]) -> str:
    """The innermost container around all names."""
    for root in ancestors(names[0]):
        if all(is_under(name, [root]) for name in names):
            return root
    return ""
