"""Compares the configs that are attached to the sources of an average. The result has the first source's."""

from collections.abc import Iterator, Sequence

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, MismatchError, list_some
from shardfmt.interop.families.config import CONFIG, Config, read_config
from shardfmt.interop.hf.files import ADAPTER_CONFIG, LORA_METADATA
from shardfmt.interop.nanotron.paths import MODEL_CONFIG

# With any of these different, the same numbers in an adapter change the model by another amount.
_ADAPTER_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out")
# Earlier releases of PEFT had no such settings, and did not write them.
_ADAPTER_DEFAULTS: Config = {"alpha_pattern": {}, "use_rslora": False}
# These tell where a config came from, or how to run the model, and not what it computes.
_IRRELEVANT = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


def says_quantized(source: Source) -> bool:
    return bool(_config(source, CONFIG).get("quantization_config"))


def check_adapters(sources: Sequence[Source]) -> None:
    """Refuse adapters whose weights are scaled differently."""
    differences = [
        *_differences(sources, ADAPTER_CONFIG, _ADAPTER_DEFAULTS),
        *_differences(sources, LORA_METADATA, {}),
    ]
    for source, keys in differences:
        if scaling := [key for key in keys if key.endswith(_ADAPTER_SCALING)]:  # as unet.lora_alpha does
            raise MismatchError(
                f"the adapters in {sources[0].url} and {source.url} differ in {list_some(scaling)}, so their "
                "weights have no mean. Export each with its adapter merged, and average those"
            )


def settings_notices(sources: Sequence[Source]) -> Iterator[str]:
    """Where the mean of the weights may not be the model that its user expects."""
    for name in (CONFIG, MODEL_CONFIG):
        for source, keys in _differences(sources, name, {}):
            if relevant := [key for key in keys if key not in _IRRELEVANT]:
                yield f"{name} of {source.url} differs in {list_some(relevant)}; the first source's is kept"
    adapter = _config(sources[0], ADAPTER_CONFIG)
    if adapter.get("peft_type") == "LORA" or LORA_METADATA in sources[0].catalogue.attachments:
        yield (
            "the two factors of each LoRA layer are averaged apart, which is close to the mean of their "
            "products only within one run; for that mean, merge each adapter first"
        )


def _differences(
    sources: Sequence[Source], name: str, defaults: Config
) -> Iterator[tuple[Source, list[str]]]:
    """Each later source, with the keys to which its config `name` and the first's give different values."""
    configs = [_config(source, name) for source in sources]
    first, *others = [defaults | config if config else config for config in configs]
    for source, other in zip(sources[1:], others, strict=True):
        yield source, [key for key in first if key in other and first[key] != other[key]]


def _config(source: Source, name: str) -> Config:
    try:
        return read_config(source, name) or {}
    except DamagedError:
        return {}  # a trainer may attach any file under such a name
