"""Adds a LoRA adapter to the weights of its model, a few rows at a time."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from shardfmt.engine.cast import cast_values
from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.tensors import empty_tensor, memory_of
from shardfmt.errors import MismatchError, UnsupportedError, UsageError, itemize, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import short_repr
from shardfmt.interop.families.config import Config
from shardfmt.interop.families.table import model_type
from shardfmt.interop.hf.files import ADAPTER_CONFIG
from shardfmt.interop.models.adapter import BASE_LAYER, PEFT_PREFIX, Adapter, setting_for
from shardfmt.interop.models.checked import CheckedModel
from shardfmt.interop.streamed import StreamedTensor
from shardfmt.layout.boxes import full_box
from shardfmt.layout.layout import box_layout

if TYPE_CHECKING:
    import torch

_LORA_KEY = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)")
_WORKING_BYTES = 24  # for one element: the stored weight, its widened copy, the update, and the result

# With any of these, the adapted layer does not compute W + scale * B @ A.
_OTHER_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# Any other way to initialise an adapter, such as PiSSA, also changes the weights under it.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")

# These models keep the linear layers of these names as (in, out), and any other, such as a head, as usual.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


class Operand(NamedTuple):
    """A tensor with the checkpoint that it is read from."""

    source: Source
    tensor: TensorInfo

    def read(self, rows: slice | None = None, dim: int = 0) -> torch.Tensor:
        """All of it, or `rows` along `dim`, in float32 or wider."""
        import torch

        box = list(full_box(self.tensor.shape))
        if rows is not None:
            box[dim] = (rows.start, rows.stop)
        layout = box_layout(self.tensor.shape, tuple(box))
        values = empty_tensor(layout.shape, self.tensor.dtype)
        self.source.read(
            [Request(self.tensor, layout, memory_of(values))], memory=max(values.nbytes, 1 << 20)
        )
        return values if values.dtype == torch.float64 else values.float()


class _LoraLayer(NamedTuple):
    """One adapted weight. Its update is `scale * B @ A`, or the transpose of that."""

    weight: Operand
    a: Operand
    b: Operand
    magnitude: Operand | None
    """DoRA's length for each output."""
    scale: float
    transposed: bool
    """Whether the weight is kept as (in, out), as an embedding is."""

    def chunks(self, dtype: DType, window: int) -> Iterator[memoryview]:
        factors = self._dora_factors(window)
        for rows, merged in self._bands(window):
            if factors is not None:
                merged *= factors if self.transposed else factors[rows, None]
            result = cast_values(merged, dtype, self.weight.tensor.name)
            yield memory_of(result)

    def _bands(self, window: int) -> Iterator[tuple[slice, torch.Tensor]]:
        """Some rows of the updated weight at a time. The factor that spans a row is held whole."""
        height, *rest = self.weight.tensor.shape
        step = max(window // (_WORKING_BYTES * math.prod(rest)), 1)
        right = self.b.read().T if self.transposed else self.a.read().flatten(1)
        for start in range(0, height, step):
            rows = slice(start, min(start + step, height))
            left = self.a.read(rows, dim=1).T if self.transposed else self.b.read(rows).flatten(1)
            merged = self.weight.read(rows).flatten(1)
            merged += (left @ right.to(left.dtype)) * self.scale
            yield rows, merged

    def _dora_factors(self, window: int) -> torch.Tensor | None:
        """For each output, what scales its weights to the length that DoRA has learnt."""
        import torch

        if self.magnitude is None:
            return None
        magnitude = self.magnitude.read().flatten()
        squares = torch.zeros_like(magnitude)
        for rows, merged in self._bands(window):
            if self.transposed:
                squares += merged.square().sum(0)
            else:
                squares[rows] = merged.square().sum(1)
        return magnitude / squares.sqrt()


class AdapterMerge:
    """What an adapter makes of the tensors of a model. Nothing is read until a result is streamed."""

    def __init__(self, adapter_source: Source, adapter: Adapter, base: Source, model: CheckedModel) -> None:
        if model.config and model.config.get("quantization_config"):
            raise UsageError(
                "the base model is quantized; merge the adapter into the unquantized one, given as base"
            )
        self._config = adapter.config
        self._model = model
        self._keys = _key_table(model)
        self._operands = {key: Operand(base, tensor) for key, tensor in model.tensors.items()}
        self._problems: list[str] = []
        self._replaced: set[str] = set()
        self._layers: dict[str, _LoraLayer] = {}
        self._biases: dict[str, tuple[Operand, float]] = {}

        modules: defaultdict[str, dict[str, Operand]] = defaultdict(dict)
        for key, tensor in adapter.tensors.items():
            inner_key, operand = key.removeprefix(PEFT_PREFIX), Operand(adapter_source, tensor)
            if found := _LORA_KEY.fullmatch(inner_key):
                modules[found[1]][found[2]] = operand
            else:
                self._replace(inner_key.replace(BASE_LAYER, "."), operand)
        for module, parts in modules.items():
            self._add_layer(module, parts)
        if self._problems:
            raise MismatchError(
                itemize(f"the adapter does not fit the model in {base.url}", self._problems[:8])
            )

    @property
    def changed(self) -> set[str]:
        """The keys of the tensors that the adapter changes."""
        return {*self._replaced, *self._layers, *self._biases}

    def result(self, key: str, stored_dtype: DType, dtype: DType | None, window: int) -> StreamedTensor:
        """A changed tensor, rounded once: to `dtype`, or else to the dtype that the model has it in."""
        operand = self._operands[key]
        shape = operand.tensor.shape
        if key in self._layers:
            target = dtype or stored_dtype
            return StreamedTensor(target, shape, partial(self._layers[key].chunks, target, window))
        if key in self._biases:
            target = dtype or stored_dtype
            return StreamedTensor(target, shape, partial(_bias_chunks, operand, *self._biases[key], target))
        chunks = partial(operand.source.stream, operand.tensor, None, window)
        return StreamedTensor(operand.tensor.dtype, shape, chunks)

    def _model_key(self, key: str) -> str | None:
        found = self._keys.get(key)
        if found is None:
            self._problems.append(f"the model has no {key}")
        return found

    def _replace(self, adapter_key: str, operand: Operand) -> None:
        """A module that was trained whole. An embedding may have gained rows, for new tokens."""
        if (key := self._model_key(adapter_key)) is None:
            return
        old_shape, new_shape = self._operands[key].tensor.shape, operand.tensor.shape
        is_table = key.endswith(("embed_tokens.weight", "lm_head.weight"))
        if new_shape != old_shape and not (is_table and new_shape[1:] == old_shape[1:]):
            self._problems.append(
                f"{key} has the shape {new_shape} in the adapter, and {old_shape} in the model"
            )
        self._operands[key] = operand
        self._replaced.add(key)

    def _add_layer(self, module: str, parts: Mapping[str, Operand]) -> None:
        if (key := self._model_key(f"{module}.weight")) is None:
            return
        is_embedding = "embedding_A" in parts
        a = parts.get("embedding_A" if is_embedding else "A.weight")
        b = parts.get("embedding_B" if is_embedding else "B.weight")
        if a is None or b is None:
            self._problems.append(f"{module} has only one of lora_A and lora_B")
            return
        weight = self._operands[key]
        transposed = is_embedding or self._is_conv1d(module)
        update_shape = (*b.tensor.shape[:1], *a.tensor.shape[1:])
        if transposed:
            update_shape = update_shape[::-1]
        if update_shape != weight.tensor.shape or math.prod(b.tensor.shape[1:]) != a.tensor.shape[0]:
            self._problems.append(f"{key} has the shape {weight.tensor.shape}, and its update {update_shape}")
        elif not weight.tensor.dtype.floating:
            self._problems.append(f"{key} is stored as {weight.tensor.dtype}")

        scale = self._scale(module, rank=a.tensor.shape[0])
        self._layers[key] = _LoraLayer(weight, a, b, parts.get("magnitude_vector"), scale, transposed)
        if "B.bias" in parts and (bias_key := self._model_key(f"{module}.bias")):
            self._biases[bias_key] = (parts["B.bias"], scale)

    def _is_conv1d(self, module: str) -> bool:
        """PEFT goes by the class of each layer. Its `fan_in_fan_out` tells only that of the last one."""
        if self._model.found is not None:
            return False
        if model_type(self._model.config or {}) in _CONV1D_MODELS:
            return module.endswith(_CONV1D_LAYERS)
        return bool(self._config.get("fan_in_fan_out")) and not module.endswith("lm_head")

    def _scale(self, module: str, rank: int) -> float:
        alpha = setting_for(self._config, module, "lora_alpha", "alpha_pattern")
        if not isinstance(alpha, int | float):
            raise UsageError(f"lora_alpha of {ADAPTER_CONFIG} must be a number, not {short_repr(alpha)}")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)


def _bias_chunks(bias: Operand, update: Operand, scale: float, dtype: DType) -> Iterator[memoryview]:
    result = cast_values(bias.read() + update.read() * scale, dtype, bias.tensor.name)
    yield memory_of(result)


def refuse_unmergeable(config: Config, has_own_base: bool) -> None:
    """Refuse an adapter that `AdapterMerge` would not merge as PEFT does."""
    advice = "export it unmerged, and merge it with PEFT"
    if config.get("peft_type") != "LORA":
        raise UnsupportedError(
            f"only LoRA is merged, and this is {short_repr(config.get('peft_type'))}; {advice}"
        )
    if variants := [key for key in _OTHER_VARIANTS if config.get(key)]:
        raise UnsupportedError(f"a LoRA adapter with {list_some(variants)} is not merged; {advice}")
    init = config.get("init_lora_weights", True)
    if not has_own_base and init not in _PLAIN_INITS:
        raise UnsupportedError(
            f"init_lora_weights={short_repr(init)} changed the base model's weights; {advice}"
        )


def _key_table(model: CheckedModel) -> dict[str, str]:
    """From what a live model may call a tensor to its key in `model`."""
    table = {key: key for key in model.tensors}
    # transformers adds or removes the name of the trunk, as the class and the file need.
    for trunk in ("model.", "transformer.", f"{model_type(model.config or {})}."):
        for key in model.tensors:
            table.setdefault(trunk + key, key)
            table.setdefault(key.removeprefix(trunk), key)
    if model.found is None:
        return table
    stored = model.found.stored
    in_layouts = [stored.in_layout(layout) for layout in stored.architecture.family.layouts]
    published = {parts: model.found.inner_key(key) for key, parts in in_layouts[0].parts.items()}
    for converted in in_layouts:
        for key, parts in converted.parts.items():
            if parts in published:
                table[key] = published[parts]
    return table
