"""A nanotron Llama or Qwen2 as transformers has it: renamed, unfused, and with RoPE's halves apart."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial

from shardfmt.engine.source import Request, Source
from shardfmt.errors import MismatchError, UsageError, itemize, some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.strict_json import blame, count
from shardfmt.interop.hf_config import HEAD, Config, config_home, read_config
from shardfmt.interop.hf_nanotron_config import Observed, check_representable, translate_config
from shardfmt.interop.safetensors_files import WholeTensor
from shardfmt.layout import Layout, Shape, SlicesPair
from shardfmt.layout.boxes import full_box
from shardfmt.layout.layout import box_layout, whole_layout

EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"

_SETTINGS = "model_config.json"
_RUN_CONFIG = "config.yaml"
_HEAD = "model.lm_head.pp_block.weight"
_ROUTER = re.compile(r"model\.decoder\.([0-9]{1,9})\.pp_block\.mlp\.router\.weight")
_MUP = re.compile(rb"^\s*use_mup:\s*true\b", re.MULTILINE | re.IGNORECASE)


def from_nanotron(
    source: Source, weights: Mapping[str, TensorInfo], window: int
) -> tuple[list[WholeTensor], Config, list[str]]:
    """The tensors, the config and notices. `weights` has nanotron's parameter names, aliases included."""
    settings = read_config(source, _SETTINGS)
    if settings is None:
        raise UsageError(
            f"{source.store.url()} has nanotron's parameters but no {_SETTINGS}, which tells the heads and "
            "the kind of RoPE; attach that file when saving, or export safetensors"
        )
    observed = _observe(weights)
    run_config = source.catalogue.attachments.get(_RUN_CONFIG)
    check_representable(settings, observed, bool(run_config and _MUP.search(source.blob(run_config))))
    with blame(config_home(source, _SETTINGS)):
        count(settings.get("num_hidden_layers"), "num_hidden_layers", most=len(weights))
        config = translate_config(settings, observed)
    # The releases that had no such key always trained interleaved.
    converter = _Converter(source, weights, config, bool(settings.get("rope_interleaved", True)), window)
    tensors = list(converter.model(observed))
    if problems := converter.problems():
        raise MismatchError(itemize(f"the weights of {source.store.url()} do not fit {_SETTINGS}", problems))
    return tensors, config, list(_notices(settings, config))


def _observe(weights: Mapping[str, TensorInfo]) -> Observed:
    return Observed(
        vocabulary=(*weights[EMBEDDING].shape, 0)[0],
        qkv_bias=any(name.endswith(".qkv_proj.bias") for name in weights),
        output_bias=any(name.endswith(".o_proj.bias") for name in weights),
        expert_layers=[int(found[1]) for name in weights if (found := _ROUTER.fullmatch(name))],
    )


def _notices(settings: Config, config: Config) -> Iterator[str]:
    if settings.get("vocab_size") != config["vocab_size"]:
        yield f"vocab_size is {config['vocab_size']}, as the embedding has that many rows"
    if config["rope_scaling"]:
        yield "rope_scaling is carried over, and transformers applies it; check that the training did too"


class _Converter:
    """Takes each parameter that the config implies, and notes those that are absent or of another shape."""

    def __init__(
        self,
        source: Source,
        weights: Mapping[str, TensorInfo],
        config: Config,
        interleaved: bool,
        window: int,
    ) -> None:
        self._source, self._config, self._interleaved, self._window = source, config, interleaved, window
        self._hidden: int = config["hidden_size"]
        self._left = dict(weights)
        self._faults: list[str] = []

    def problems(self) -> list[str]:
        return self._faults + ([f"it has no place for {some(self._left)}"] if self._left else [])

    def model(self, observed: Observed) -> Iterator[WholeTensor]:
        table = (observed.vocabulary, self._hidden)
        embedding = self._left[EMBEDDING]
        yield from self._rename(EMBEDDING, table, "model.embed_tokens.weight")
        for layer in range(self._config["num_hidden_layers"]):
            yield from self._layer(layer, observed)
        yield from self._rename(
            "model.final_layer_norm.pp_block.weight", (self._hidden,), "model.norm.weight"
        )
        if self._config["tie_word_embeddings"]:
            if self._left.get(_HEAD, embedding).name == embedding.name:
                self._left.pop(_HEAD, None)
                return
            self._config["tie_word_embeddings"] = False  # a head that is stored by itself may differ
        yield from self._rename(_HEAD, table, HEAD)

    def _layer(self, layer: int, observed: Observed) -> Iterator[WholeTensor]:
        old, new, hidden = f"model.decoder.{layer}.pp_block", f"model.layers.{layer}", self._hidden
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield from self._rename(f"{old}.{norm}.weight", (hidden,), f"{new}.{norm}.weight")
        yield from self._attention(f"{old}.attn", f"{new}.self_attn", observed)
        if layer in observed.expert_layers:
            yield from self._experts(f"{old}.mlp", f"{new}.mlp")
        else:
            yield from self._mlp(f"{old}.mlp", f"{new}.mlp", self._config["intermediate_size"])

    def _attention(self, old: str, new: str, observed: Observed) -> Iterator[WholeTensor]:
        head, hidden = self._config["head_dim"], self._hidden
        q, kv = head * self._config["num_attention_heads"], head * self._config["num_key_value_heads"]
        rotated = head if self._interleaved else None
        for leaf, rest in {"weight": (hidden,), **({"bias": ()} if observed.qkv_bias else {})}.items():
            if fused := self._take(f"{old}.qkv_proj.{leaf}", (q + 2 * kv, *rest)):
                yield self._rows(fused, 0, q, f"{new}.q_proj.{leaf}", rotated)
                yield self._rows(fused, q, kv, f"{new}.k_proj.{leaf}", rotated)
                yield self._rows(fused, q + kv, kv, f"{new}.v_proj.{leaf}")
        yield from self._rename(f"{old}.o_proj.weight", (hidden, q), f"{new}.o_proj.weight")
        if observed.output_bias:
            yield from self._rename(f"{old}.o_proj.bias", (hidden,), f"{new}.o_proj.bias")

    def _mlp(self, old: str, new: str, size: int) -> Iterator[WholeTensor]:
        if fused := self._take(f"{old}.gate_up_proj.weight", (2 * size, self._hidden)):
            yield self._rows(fused, 0, size, f"{new}.gate_proj.weight")
            yield self._rows(fused, size, size, f"{new}.up_proj.weight")
        yield from self._rename(f"{old}.down_proj.weight", (self._hidden, size), f"{new}.down_proj.weight")

    def _experts(self, old: str, new: str) -> Iterator[WholeTensor]:
        config, hidden = self._config, self._hidden
        experts, size = config["num_experts"], config["moe_intermediate_size"]
        yield from self._rename(f"{old}.router.weight", (experts, hidden), f"{new}.gate.weight")
        fused = self._take(f"{old}.experts.merged_gate_up_proj", (experts, hidden, 2 * size))
        down = self._take(f"{old}.experts.merged_down_proj", (experts, size, hidden))
        if fused and down:
            parts = (("gate", fused, range(size)), ("up", fused, range(size, 2 * size)))
            for expert in range(experts):
                for part, tensor, columns in (*parts, ("down", down, range(hidden))):
                    chunks = partial(_transposed, self._source, tensor, expert, columns, self._window)
                    key = f"{new}.experts.{expert}.{part}_proj.weight"
                    yield WholeTensor(key, tensor.dtype, (len(columns), tensor.shape[1]), chunks)
        shared = config["shared_expert_intermediate_size"]
        yield from self._mlp(f"{old}.shared_expert", f"{new}.shared_expert", shared)
        gate = "shared_expert_gate.weight"
        yield from self._rename(f"{old}.{gate}", (1, hidden), f"{new}.{gate}")

    def _take(self, name: str, shape: Shape) -> TensorInfo | None:
        tensor = self._left.pop(name, None)
        if tensor is not None and tensor.shape == shape:
            self._source.check_backed(tensor, whole_layout(shape))
            return tensor
        self._faults.append(
            f"{name} has the shape {tensor.shape}, not {shape}" if tensor else f"{name} is missing"
        )
        return None

    def _rename(self, name: str, shape: Shape, key: str) -> Iterator[WholeTensor]:
        if tensor := self._take(name, shape):
            yield self._rows(tensor, 0, shape[0], key)

    def _rows(
        self, tensor: TensorInfo, first: int, rows: int, key: str, head: int | None = None
    ) -> WholeTensor:
        layout = _row_layout(tensor.shape, first, rows, head)
        chunks = partial(self._source.stream, tensor, layout, self._window)
        return WholeTensor(key, tensor.dtype, layout.shape, chunks)


@lru_cache(maxsize=16)  # every layer has the same few
def _row_layout(shape: Shape, first: int, rows: int, head: int | None) -> Layout:
    """Some rows of a tensor. Within each `head`, the even rows come first and then the odd ones."""
    if head is None:
        return box_layout(shape, ((first, first + rows), *full_box(shape[1:])))
    if head % 2:
        raise MismatchError(f"RoPE turns pairs of rows, and {_SETTINGS} gives a head {head} of them")
    half = head // 2
    pairs = [
        SlicesPair(
            (slice(start + odd * half, start + (odd + 1) * half),),
            (slice(first + start + odd, first + start + head, 2),),
        )
        for start in range(0, rows, head)
        for odd in (0, 1)
    ]
    return Layout(shape, (rows, *shape[1:]), pairs)


def _transposed(
    source: Source, tensor: TensorInfo, expert: int, columns: range, window: int
) -> Iterator[memoryview]:
    """Columns of one expert's matrix, as rows: nanotron keeps experts as (in, out)."""
    import numpy

    rows, itemsize = tensor.shape[1], tensor.dtype.itemsize
    width = max(window // (2 * rows * itemsize), 1)  # a band is held twice
    for start in range(columns.start, columns.stop, width):
        stop = min(start + width, columns.stop)
        band = numpy.empty((rows, stop - start), f"u{itemsize}")
        layout = box_layout(tensor.shape, ((expert, expert + 1), (0, rows), (start, stop)))
        source.read([Request(tensor, layout, band.data.cast("B"))], memory=window)
        yield band.T.copy().data.cast("B")
