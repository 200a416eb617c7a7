"""Takes a model's weights from the full-precision copies that its optimizer keeps."""

import dataclasses

from shardfmt.errors import DamagedError, MismatchError, UnsupportedError, UsageError, list_some
from shardfmt.format.catalogue import Catalogue, TensorInfo, UnreadableValue
from shardfmt.format.optimizers import MASTER, parameter_weights, state_entries
from shardfmt.interop.families.view import renamed
from shardfmt.layout import Hint
from shardfmt.layout.layout import is_whole


def with_masters(catalogue: Catalogue, url: str) -> Catalogue:
    """`catalogue`, with each weight that has a master copy replaced by that copy."""
    masters = _masters(catalogue)
    if not masters:
        _refuse_unread_optimizer(catalogue, url)
        raise UsageError(
            f"{url} has no master weights: its optimizer, if it has one, steps the weights themselves. "
            "Leave masters out"
        )
    tensors = dict(catalogue.tensors)
    for name, master in masters.items():
        weight = tensors[name]
        if master.shape != weight.shape:
            raise MismatchError(f"{name} has the shape {weight.shape}, and {master.name} has {master.shape}")
        tensors[name] = renamed(master, name)._replace(hint=_hint_of(weight))
    notices = list(catalogue.notices)
    modules = {name.rpartition("/")[0] for name in masters}
    others = [name for name in tensors if name not in masters and name.rpartition("/")[0] in modules]
    if others := [name for name in others if tensors[name].dtype.floating]:
        notices.append(f"{list_some(others, 3)}: no master copy, so taken as stored")
    return dataclasses.replace(catalogue, tensors=tensors, notices=notices)


def _refuse_unread_optimizer(catalogue: Catalogue, url: str) -> None:
    """An optimizer that could not be read may well have masters, so say that, and not that there are none."""
    for name, value in catalogue.values.items():
        if isinstance(value, UnreadableValue) and name.startswith("optim"):
            error = DamagedError if value.damaged else UnsupportedError
            raise error(f"any master weights of {url} lie in {name}, which cannot be read: {value.reason}")


def _masters(catalogue: Catalogue) -> dict[str, TensorInfo]:
    """The master of each weight that has one, by the name under which the weight is stored."""
    weights = parameter_weights(catalogue)
    masters: dict[str, TensorInfo] = {}
    for name, entry in state_entries(catalogue).items():
        weight = weights[entry.optimizer].get(entry.parameter)
        master = catalogue.tensor(name)
        if entry.path == MASTER and weight is not None and master is not None:
            masters.setdefault(catalogue.aliases.get(weight, weight), master)
    return masters


def _hint_of(weight: TensorInfo) -> Hint | None:
    """A master is often flattened by ZeRO. As a weight, it is divided as the weight was."""
    if weight.hint is None and all(is_whole(piece.layout) for piece in weight.pieces):
        return Hint((), ())
    return weight.hint
