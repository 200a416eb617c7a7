"""One model's parameters under their canonical names: their shapes, and their splits over tp."""

from collections.abc import Iterator
from typing import NamedTuple

from shardfmt.errors import DamagedError
from shardfmt.format.strict_json import count, expect
from shardfmt.interop.families.config import Config
from shardfmt.interop.families.layouts import (
    ATTENTION,
    EMBEDDING,
    EXPERT,
    FINAL_NORM,
    HEAD,
    LAYER,
    MLP,
    ROUTER,
    SHARED_EXPERT,
)
from shardfmt.interop.families.table import LLAMA_DEFAULTS, Family, Switch, ties_head
from shardfmt.layout import Shape, Split

# Names and rows are counted through, so a config must not be able to ask for billions of them.
MAX_LAYERS = 1 << 12
MAX_EXPERTS = 1 << 18  # in all layers together
MAX_ATTENTION_ROWS = 1 << 18


class Heads(NamedTuple):
    """The numbers of query heads and of key/value heads, and the rows that each has."""

    queries: int
    keys: int
    size: int


class ParameterSpec(NamedTuple):
    """What is common to a parameter in all layers and experts."""

    shape: Shape
    split: Split | None = None
    """Its rule over tp. None if every rank has all of it."""
    present: bool = True
    """False for a bias that this config switches off, and for the head of a tied model."""
    rotated: bool = False
    """Whether RoPE is applied to its output."""


def read_heads(settings: Config) -> Heads:
    queries = count(settings.get("num_attention_heads"), "num_attention_heads", least=1)
    keys = count(settings.get("num_key_value_heads") or queries, "num_key_value_heads", least=1)
    size = settings.get("head_dim") or count(settings.get("hidden_size"), "hidden_size") // queries
    return Heads(queries, keys, count(size, "the size of a head", least=1))


class Architecture:
    """A family with the sizes of one `config.json`. A malformed setting is a `DamagedError`.

    Attributes:
        settings: The decoder's settings, with the defaults of transformers filled in.
        parameters: By their canonical names, in which `{layer}` and `{expert}` are left open.
    """

    def __init__(self, family: Family, config: Config) -> None:
        self.family = family
        self.config = config
        stated = config
        if family.text_config:
            stated = expect(config.get(family.text_config, {}), dict, family.text_config)
        self.settings: Config = {**LLAMA_DEFAULTS, **family.defaults, **stated}
        self.tied = ties_head(config)
        self.heads = read_heads(self.settings)
        self.hidden = self._size("hidden_size")
        self.vocabulary = self._size("vocab_size")
        self.layers = count(self.settings["num_hidden_layers"], "num_hidden_layers", MAX_LAYERS)
        self.experts = self._count_experts()
        self.expert_layers = self._find_expert_layers()
        if max(self.heads.queries, self.heads.keys) * self.heads.size > MAX_ATTENTION_ROWS:
            raise DamagedError(f"its attention heads have more than {MAX_ATTENTION_ROWS} rows together")
        self.parameters = self._list_parameters()

    def numbers(self, template: str) -> Iterator[dict[str, int]]:
        """Each choice of `layer` and `expert` for which the canonical parameter `template` exists."""
        for layer in self.layers_with(template):
            if "{expert}" in template:
                yield from ({"layer": layer, "expert": expert} for expert in range(self.experts))
            else:
                yield {"layer": layer}

    def layers_with(self, template: str) -> list[int]:
        """The layers that have a parameter. One outside the layers counts as that of a single layer."""
        if "{layer}" not in template:
            return [0]
        if template.startswith((EXPERT, SHARED_EXPERT, ROUTER)):
            return self.expert_layers
        if template.startswith(MLP):
            return [layer for layer in range(self.layers) if layer not in self.expert_layers]
        return list(range(self.layers))

    def _size(self, key: str) -> int:
        return count(self.settings.get(key), key, least=1)

    def _is_on(self, switch: Switch) -> bool:
        if isinstance(switch, str):
            return bool(self.settings.get(switch))
        return switch

    def _count_experts(self) -> int:
        if self.family.expert_size is None:
            return 0
        # transformers takes either key, and which one it writes varies with the family and the release.
        key = "num_local_experts" if "num_local_experts" in self.settings else "num_experts"
        return count(self.settings[key], key, MAX_EXPERTS // max(self.layers, 1))

    def _find_expert_layers(self) -> list[int]:
        if not self.experts:
            return []
        dense = expect(self.settings.get("mlp_only_layers") or [], list, "mlp_only_layers")
        step = count(self.settings.get("decoder_sparse_step", 1), "decoder_sparse_step", least=1)
        return [layer for layer in range(self.layers) if layer not in dense and (layer + 1) % step == 0]

    def _list_parameters(self) -> dict[str, ParameterSpec]:
        family, hidden = self.family, self.hidden
        table = ParameterSpec((self.vocabulary, hidden), Split("tp", 0))
        norm = ParameterSpec((hidden,))

        parameters = {EMBEDDING: table}
        parameters |= self._attention()
        parameters |= self._mlp(MLP, self._size("intermediate_size"), self._is_on(family.mlp_bias))
        if self.experts and family.expert_size:
            parameters[ROUTER] = ParameterSpec((self.experts, hidden))
            parameters |= self._mlp(EXPERT, self._size(family.expert_size), bias=False)
        if self.experts and family.shared_expert:
            parameters |= self._mlp(SHARED_EXPERT, self._size("shared_expert_intermediate_size"), bias=False)
            parameters[SHARED_EXPERT + "_gate.weight"] = ParameterSpec((1, hidden))
        for name in ("input_layernorm", "post_attention_layernorm", *family.extra_norms):
            parameters[f"{LAYER}.{name}.weight"] = norm
        parameters[FINAL_NORM] = norm
        parameters[HEAD] = table._replace(present=not self.tied)
        return parameters

    def _attention(self) -> dict[str, ParameterSpec]:
        queries, keys, size = self.heads
        qkv_bias = self._is_on(self.family.qkv_bias)
        by_head = Split("tp", 0, unit=size)
        by_shared_head = Split("tp", 0, unit=size, repeat=True)

        parameters: dict[str, ParameterSpec] = {}
        parameters |= self._column("q_proj", queries * size, by_head, qkv_bias, rotated=True)
        parameters |= self._column("k_proj", keys * size, by_shared_head, qkv_bias, rotated=True)
        parameters |= self._column("v_proj", keys * size, by_shared_head, qkv_bias)
        output_bias = self._is_on(self.family.output_bias)
        parameters |= self._row("o_proj", queries * size, Split("tp", 1, unit=size), output_bias)
        if self.family.qk_norm:
            parameters["q_norm.weight"] = ParameterSpec((size,), rotated=True)
            parameters["k_norm.weight"] = ParameterSpec((size,), rotated=True)
        return {f"{ATTENTION}.{name}": parameter for name, parameter in parameters.items()}

    def _mlp(self, module: str, size: int, bias: bool) -> dict[str, ParameterSpec]:
        return {
            **self._column(f"{module}.gate_proj", size, Split("tp", 0), bias),
            **self._column(f"{module}.up_proj", size, Split("tp", 0), bias),
            **self._row(f"{module}.down_proj", size, Split("tp", 1), bias),
        }

    def _column(
        self, module: str, outputs: int, split: Split, bias: bool, rotated: bool = False
    ) -> dict[str, ParameterSpec]:
        """A column-parallel linear layer: each rank has some of the outputs."""
        return {
            f"{module}.weight": ParameterSpec((outputs, self.hidden), split, rotated=rotated),
            f"{module}.bias": ParameterSpec((outputs,), split, present=bias, rotated=rotated),
        }

    def _row(self, module: str, inputs: int, split: Split, bias: bool) -> dict[str, ParameterSpec]:
        """A row-parallel linear layer. Its bias is added once, after the ranks' sums are reduced."""
        return {
            f"{module}.weight": ParameterSpec((self.hidden, inputs), split),
            f"{module}.bias": ParameterSpec((self.hidden,), present=bias),
        }
