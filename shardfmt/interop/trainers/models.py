"""The model folders of the Hugging Face libraries: transformers, PEFT adapters, and diffusers."""

import re
from collections import defaultdict
from collections.abc import Iterable

from shardfmt.engine.read.source import Source
from shardfmt.format.catalogue import Blob, Catalogue
from shardfmt.format.lenient_text import MAX_TYPED_BYTES, read_typed_json
from shardfmt.format.names import escape
from shardfmt.format.strict_json import damaged, expect, reading_file
from shardfmt.interop.families.config import CONFIG
from shardfmt.interop.hf.files import DIFFUSERS_STEM, PEFT_STEM, PIPELINE_INDEX, TRANSFORMERS_STEM
from shardfmt.interop.hf.read import open_hf
from shardfmt.interop.mounting import mount
from shardfmt.interop.single_file.safetensors import MODEL
from shardfmt.storage import Listing, Store

DIFFUSERS = "diffusers"

# What each library calls its weights, in the order in which they are preferred.
_STEMS = (TRANSFORMERS_STEM, "pytorch_model", PEFT_STEM, DIFFUSERS_STEM)
# A variant, such as `fp16`, stands before the number of a shard or after it, and in an index before `.json`.
_WEIGHT_FILE = re.compile(
    rf"(?P<stem>{'|'.join(_STEMS)})(?:\.(?P<before>\w+))?(?:-\d+-of-\d+)?(?:\.(?P<after>\w+))?"
    r"\.(?P<ending>safetensors|bin)(?P<index>\.index(?:\.(?P<last>\w+))?\.json)?"
)
_ANY_WEIGHTS = re.compile(r".*\.(safetensors|bin|index(\.\w+)?\.json)")
_SMALL_FILE = re.compile(r"[^.].*\.(json|txt|model|jinja)")  # of a pipeline's part: no code and no weights


def _forms(names: Iterable[str]) -> list[list[str]]:
    """The files of each form in which a folder holds weights, the preferred form first."""
    forms = defaultdict(list)
    for name in names:
        if match := _WEIGHT_FILE.fullmatch(name):
            variant = match["before"] or match["after"] or match["last"] or ""
            is_pickled = match["ending"] == "bin"
            forms[variant, is_pickled, _STEMS.index(match["stem"])].append(name)
    return [forms[key] for key in sorted(forms)]


def is_weight_file(name: str) -> bool:
    """Whether one of these libraries gives this name to a file of weights, or to an index of such files."""
    return _WEIGHT_FILE.fullmatch(name) is not None


def has_model(listing: Listing) -> bool:
    """Whether a folder has weights under one of the names that these libraries give them."""
    return any(map(is_weight_file, listing.files))


def open_model(store: Store, listing: Listing) -> Source:
    """Open the weights of a model or an adapter under `model/`, with its config and tokenizer attached.

    Of several forms of the weights, one is read: no variant before a variant, and safetensors before pickles.
    """
    chosen, *others = _forms(listing.files) or [[]]
    files = dict(listing.files)
    unwanted = [name for form in others for name in form]
    if chosen and not any(name.endswith(".index.json") for name in chosen):  # an index may name any file
        unwanted = [name for name in files if _ANY_WEIGHTS.fullmatch(name) and name not in chosen]
    for name in unwanted:
        del files[name]
    source = open_hf(store, Listing(files, listing.folders))
    catalogue = source.catalogue
    catalogue.read_files.update(chosen)
    for form in others:
        catalogue.left_behind.update(dict.fromkeys(form, f"the weights are read from {min(chosen)}"))
    return source


def mount_model(source: Source, folder: str, listing: Listing) -> None:
    """Enter the model in a subfolder under that folder's name, and attach the small files beside it."""
    if has_model(listing):
        inner = open_model(source.store.child(folder), listing)
        mount(source.catalogue, inner.catalogue, folder, {MODEL: escape(folder)})
    for name in filter(_SMALL_FILE.fullmatch, listing.files):
        if not is_weight_file(name):
            source.catalogue.attachments[f"{folder}/{name}"] = Blob(f"{folder}/{name}")


def open_pipeline(store: Store, listing: Listing) -> Source:
    """A diffusers pipeline. Each of its parts, such as `unet`, appears under its own name."""
    data = store.read(PIPELINE_INDEX, MAX_TYPED_BYTES)
    with reading_file(store.url(PIPELINE_INDEX)):
        index = expect(read_typed_json(data), dict, "its content")
    source = Source(store, Catalogue(DIFFUSERS, "", attachments={PIPELINE_INDEX: Blob(PIPELINE_INDEX)}))
    source.catalogue.read_files.add(PIPELINE_INDEX)
    # A part is listed with its library and its class, or with two nulls if the pipeline goes without it.
    parts = [name for name, entry in index.items() if type(entry) is list and len(entry) == 2 and entry[0]]
    for part in parts:
        if part in listing.folders:  # a name from the index is never used as a path unless it is listed
            inside = store.list(part)
            mount_model(source, part, inside)
            if has_model(inside) != (CONFIG in inside.files):
                source.catalogue.notices.append(f"{part}/ lacks either its weights or its {CONFIG}")
        else:
            source.catalogue.notices.append(f"{PIPELINE_INDEX} lists the part {part}, which the folder lacks")
    if not source.catalogue.tensors:
        raise damaged(store.url(), f"none of the parts that {PIPELINE_INDEX} lists has weights")
    return source
