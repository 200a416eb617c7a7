"""Lightning's hyperparameters as plain data. Lightning pickles them, so they can be any object at all."""

import argparse
import sys
import warnings
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy
import torch

import shardfmt as sf

# Where a LightningModule and a LightningDataModule keep their hyperparameters, and the class of those.
_CLASS_KEYS = {"hyper_parameters": "hparams_type", "datamodule_hyper_parameters": "datamodule_hparams_type"}
_KINDS = "hyper_parameter_kinds"
"""Our entry in a checkpoint: what each hyperparameter was, unless it was plain data already."""
_TOP_KINDS = "top_level_kinds"
"""Likewise for the configs among the checkpoint's own keys, where users of Fabric keep them."""

_SCALARS = (type(None), bool, int, float, str, bytes, torch.Tensor, torch.dtype, torch.device, torch.Size)


def to_plain(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the checkpoint that can be saved. Hyperparameters that are code are left out, with a warning.

    A resume does not read them, so they must not cost a run its checkpoints.
    """
    result = dict(checkpoint)
    for key, class_key in _CLASS_KEYS.items():
        if class_key in result:  # Lightning sets it for OmegaConf alone
            result[key], result[class_key] = _convert(result[key])
        elif isinstance(result.get(key), Mapping):
            converted = {name: _convert(value) for name, value in result[key].items()}
            result[key] = {name: value for name, (value, kind) in converted.items() if kind != "left out"}
            kinds = {name: kind for name, (_, kind) in converted.items() if kind != "plain"}
            if kinds:
                result.setdefault(_KINDS, {})[key] = kinds
        if names := left_out(result, key):
            warnings.warn(
                f"the hyperparameters {', '.join(names)} are not plain data, so they are not saved, and "
                "load_from_checkpoint will ask for them. To silence this, name them in "
                "save_hyperparameters(ignore=...)",
                sf.CheckpointWarning,
                stacklevel=2,
            )
    for key, value in list(result.items()):
        if not isinstance(value, dict | list):
            plain, kind = _convert(value)
            if kind in ("Namespace", "OmegaConf"):
                result[key] = plain
                result.setdefault(_TOP_KINDS, {})[key] = kind
    return result


def from_plain(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Undo `to_plain` in place, as far as it can be undone."""
    for key, kind in checkpoint.pop(_TOP_KINDS, {}).items():
        if key in checkpoint:
            checkpoint[key] = _restore(checkpoint[key], kind)
    for key, class_key in _CLASS_KEYS.items():
        if checkpoint.get(class_key) == "OmegaConf":
            checkpoint[key] = _restore(checkpoint[key], "OmegaConf")
            checkpoint[class_key] = type(checkpoint[key])
        for name, kind in checkpoint.get(_KINDS, {}).get(key, {}).items():
            if kind != "left out":
                checkpoint[key][name] = _restore(checkpoint[key][name], kind)
    return checkpoint


def left_out(checkpoint: Mapping[str, Any], key: str) -> list[str]:
    """The names of the hyperparameters under `key` that were not saved."""
    kinds = checkpoint.get(_KINDS, {}).get(key, {})
    return [name for name, kind in kinds.items() if kind == "left out"]


def _convert(value: Any) -> tuple[Any, str]:
    """The value as plain data, and its kind."""
    omegaconf = sys.modules.get("omegaconf")  # a config exists only if the trainer has imported it
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        return omegaconf.OmegaConf.to_container(value, enum_to_str=True), "OmegaConf"
    if type(value) is argparse.Namespace and _is_plain(vars(value)):
        return dict(vars(value)), "Namespace"
    if _is_plain(value):
        return value, "plain"
    return None, "left out"


def _restore(value: Any, kind: str) -> Any:
    if kind == "Namespace":
        return argparse.Namespace(**value)
    from omegaconf import OmegaConf

    return OmegaConf.create(value)


def _is_plain(value: Any) -> bool:
    """Whether the value comes back from a checkpoint as the same type. A subclass would not."""
    if type(value) is dict:
        return all(map(_is_plain, value)) and all(map(_is_plain, value.values()))
    if type(value) in (list, tuple, set, frozenset):
        return all(map(_is_plain, value))
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.dtype.kind in "biufc"
    return type(value) in _SCALARS or isinstance(value, PurePath)
