"""The names of the files in a Hugging Face folder."""

import re
from collections.abc import Collection

from shardfmt.engine.offline.folder import OutputFile
from shardfmt.engine.read.source import Source
from shardfmt.format.catalogue import Blob
from shardfmt.format.lenient_text import read_typed_text
from shardfmt.interop.families.config import CONFIG
from shardfmt.storage import Listing

ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"
# diffusers keeps a LoRA's config, and so its scale, under this key of the file's metadata. It travels as an
# attachment, so that it outlasts a reshard or an average.
LORA_METADATA_KEY = "lora_adapter_metadata"
LORA_METADATA = f"{LORA_METADATA_KEY}.json"

# What each library calls its file of weights, without the ending.
TRANSFORMERS_STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
DIFFUSERS_LORA_STEM = "pytorch_lora_weights"
PEFT_STEM = "adapter_model"

# The index of a model's shards. A variant, such as `fp16`, stands before `.json`.
INDEX = re.compile(r".*(?P<ending>\.safetensors|\.bin)\.index(\.\w+)?\.json")

# The files that go with the weights. Only these names are read from a folder or written to one, so none that
# came from a checkpoint can be a pickle or lead out of the folder.
COMPANION = re.compile(
    r"(|adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_|audio_tokenizer_"
    r"|scheduler_|quantize_|hf_quant_|sentence_bert_)config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|chat_template|normalizer|modules"
    r"|config_sentence_transformers|target_vocab|vocab-src|vocab-tgt)\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|(source|target)\.spm|[A-Za-z0-9_]+\.tiktoken"
    r"|chat_template\.jinja|additional_chat_templates/[A-Za-z0-9_-]+\.jinja"
    r"|(tokenizer|spiece|spm|sentencepiece|sentencepiece\.bpe|tiktoken)\.model(\.v[0-9])?"
    r"|[0-9]{1,3}_[A-Za-z]+/(config\.json|model\.safetensors)"
)
_COMPANION_FOLDER = re.compile(r"additional_chat_templates|[0-9]{1,3}_[A-Za-z]+")

_CODE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*\.py")
_MAY_NAME_CODE = (CONFIG, "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_TOKENIZER = re.compile(r"token|vocab|\.model|\.spm")


def is_companion(name: str) -> bool:
    """Whether a file is one of those that go with any model's weights, such as a config or a tokenizer."""
    return COMPANION.fullmatch(name) is not None


def _is_code(name: str) -> bool:
    return _CODE.fullmatch(name) is not None


def _needs_code(source: Source) -> bool:
    """Whether an attached config names classes in the folder's own Python files.

    Those are then copied along as bytes. transformers runs them only with `trust_remote_code`.
    """
    attachments = source.catalogue.attachments
    return any(
        b'"auto_map"' in source.blob(attachments[name]) for name in _MAY_NAME_CODE if name in attachments
    )


def attach_companions(source: Source, listing: Listing) -> None:
    """Attach the files of a folder that go with its weights."""
    attachments = source.catalogue.attachments
    paths = list(listing.files)
    # Further chat templates, and the modules of sentence-transformers, have folders of their own.
    for folder in filter(_COMPANION_FOLDER.fullmatch, listing.folders):
        paths += [f"{folder}/{name}" for name in source.store.list(folder).files]
    attachments.update({path: Blob(path) for path in paths if is_companion(path)})
    if any(map(_is_code, paths)) and _needs_code(source):
        attachments.update({path: Blob(path) for path in paths if _is_code(path)})


def attached_file(source: Source, name: str) -> OutputFile:
    """An attachment as a file to write. It is read when its turn comes."""
    blob = source.catalogue.attachments[name]
    return OutputFile(name, source.blob_size(blob), lambda: [source.blob(blob)])


def lora_metadata(source: Source) -> dict[str, str]:
    """What the header of a safetensors file needs for diffusers to scale the LoRA in `source` rightly."""
    blob = source.catalogue.attachments.get(LORA_METADATA)
    return {} if blob is None else {LORA_METADATA_KEY: read_typed_text(source.blob(blob))}


def companions(source: Source) -> list[str]:
    """The attachments that belong in a Hugging Face folder."""
    attachments = source.catalogue.attachments
    with_code = any(map(_is_code, attachments)) and _needs_code(source)
    return [name for name in attachments if is_companion(name) or (with_code and _is_code(name))]


def has_tokenizer(names: Collection[str]) -> bool:
    return any(_TOKENIZER.search(name) for name in names)
