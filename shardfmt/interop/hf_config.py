"""The files that go with a Hugging Face model, and what its config.json says about the weights."""

import re
from typing import NamedTuple

from shardfmt.engine.source import Source
from shardfmt.errors import DamagedError, MismatchError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.strict_json import Json, blame, count, expect
from shardfmt.format.typed import read_typed_json
from shardfmt.layout import Split

CONFIG = "config.json"
HEAD = "lm_head.weight"

# Only these names are read from a folder or written to one. None of them is code, a pickle or a path.
COMPANION = re.compile(
    r"(|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja"
    r"|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model(\.v[0-9])?"
)

Config = dict[str, Json]

_FAMILIES = ("llama", "mistral", "qwen2")
_PROJECTION = re.compile(
    r"(?:^|[./])(?:layers\.\d+\.(?:self_attn\.([qkvo])|mlp\.(gate|up|down))_proj|embed_tokens|lm_head)"
    r"\.(weight|bias)$"
)


def read_config(source: Source, name: str = CONFIG) -> Config | None:
    """An attached file of settings, if there is one."""
    if name not in source.catalogue.attachments:
        return None
    data = source.blob(source.catalogue.attachments[name])
    with blame(config_home(source, name)):
        return expect(read_typed_json(data), dict, "its content")


def config_home(source: Source, name: str = CONFIG) -> str:
    """Where an attached file is, for a message."""
    blob = source.catalogue.attachments[name]
    return source.store.url(blob.file) if blob.key is None else f"the {name} attached to {source.store.url()}"


def ties_head(config: Config) -> bool:
    """Whether transformers takes the head from the embedding. It leaves the key out where that is usual."""
    return bool(config.get("tie_word_embeddings", config.get("model_type") not in (*_FAMILIES, "qwen2_moe")))


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def read_heads(config: Config) -> Heads:
    queries = count(config.get("num_attention_heads"), "num_attention_heads", least=1)
    keys = count(config.get("num_key_value_heads") or queries, "num_key_value_heads", least=1)
    size = config.get("head_dim") or count(config.get("hidden_size"), "hidden_size") // queries
    return Heads(queries, keys, count(size, "the size of a head", least=1))


def splittable_heads(source: Source) -> Heads | None:
    """The heads of an attached config, if it is of a family whose tensor parallelism is known."""
    blob = source.catalogue.attachments.get(CONFIG)
    data = b"{}" if blob is None else source.blob(blob)
    try:
        config = expect(read_typed_json(data), dict, CONFIG)
    except DamagedError:
        return None  # a trainer may attach any file under this name
    if str(config.get("model_type")).strip().lower() not in _FAMILIES or config.get("quantization_config"):
        return None
    with blame(config_home(source)):
        return read_heads(config)


def family_rules(tensor: TensorInfo, heads: Heads) -> tuple[Split, ...]:
    """How a Llama, Mistral or Qwen2 splits `tensor` over tp. Norms and unknown names get no rule."""
    found = _PROJECTION.search(tensor.name)
    if found is None:
        return ()
    attention, mlp, leaf = found.groups()
    dim = int((attention or mlp) in ("o", "down"))
    if dim and leaf == "bias":  # added once, after the ranks' sums are reduced
        return ()
    if attention is None:
        return (Split("tp", dim),)
    number = heads.keys if attention in "kv" else heads.queries
    if tensor.shape[dim : dim + 1] != (number * heads.size,):
        raise MismatchError(
            f"{tensor.name} has the shape {tensor.shape}, and {CONFIG} gives it {number} heads of "
            f"{heads.size}; mend the config, or give the rule in a plan file"
        )
    return (Split("tp", dim, unit=heads.size, repeat=attention in "kv"),)
