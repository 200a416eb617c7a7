"""Finds a model's weights among all that a checkpoint holds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardfmt.engine.source import Source
from shardfmt.errors import UsageError, some
from shardfmt.format.catalogue import Catalogue, TensorInfo
from shardfmt.format.names import ancestors, branches, is_under, split_name
from shardfmt.format.optimizers import optimizer_states

# The keys under which trainers keep a model, the most usual first.
_MODEL_KEYS = ("model", "model_state_dict", "state_dict", "module")


class Weights(NamedTuple):
    """Both go by a parameter's name within the model. A tied tensor is here under each of its names."""

    names: dict[str, str]
    """Its name in the catalogue."""
    tensors: dict[str, TensorInfo]

    def left_behind(self, catalogue: Catalogue, kept: Iterable[str] = ()) -> Iterator[str]:
        """Notices of what else the checkpoint has, and of weights that it lacks."""
        taken = {*self.names.values(), *kept}
        entered = branches(taken)
        rest = dict.fromkeys(
            min({name, *ancestors(name)} - entered, key=len)
            for name in catalogue.names()
            if name not in taken
        )
        if rest:
            yield f"only the weights are taken; left behind: {some(rest)}"
        if catalogue.omitted:
            yield f"the source was saved without the frozen {some(catalogue.omitted, 3)}"


def find_weights(source: Source) -> Weights:
    """The tensors under the outermost key that names a model, or else all that belong to no optimizer."""
    catalogue = source.catalogue
    states = optimizer_states(catalogue)
    tensors = {n: t for n in catalogue.names() if n not in states and (t := catalogue.tensor(n))}
    if not tensors:
        raise UsageError(f"{source.store.url()} holds no weights")
    root = _root(list(tensors))
    names: dict[str, str] = {}
    for name in tensors:
        if not root or is_under(name, [root]):
            key = ".".join(split_name(name[len(root) + 1 :] if root else name))
            if names.setdefault(key, name) != name:
                raise UsageError(f"{names[key]} and {name} would both be the parameter {key}")
    return Weights(names, {key: tensors[name] for key, name in names.items()})


def _root(names: list[str]) -> str:
    ranked = [
        (branch.count("/"), _MODEL_KEYS.index(key), branch)
        for branch in branches(names)
        if (key := branch.rpartition("/")[2]) in _MODEL_KEYS
    ]
    best = sorted(branch for *rank, branch in ranked if tuple(rank) == min(ranked)[:2])
    if len(best) == 1:
        return best[0]
    return next((root for root in ancestors(names[0]) if all(is_under(name, [root]) for name in names)), "")
