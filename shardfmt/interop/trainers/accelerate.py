"""The folders of Accelerate's `save_state`, and the `checkpoint-N` of transformers' Trainer, which builds on
it.

Each object lies in a file or a subfolder of its own, and appears under the stem of that name: `model`,
`optimizer`, `scheduler`, and for further ones `model_1` and so on.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, NotFoundError, UnsupportedError, name_ranks
from shardfmt.format.catalogue import Blob, Catalogue, UnreadableValue
from shardfmt.format.lenient_text import MAX_TYPED_BYTES, read_typed_json
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.interop.dcp.chunks import DcpSource
from shardfmt.interop.foreign_runs import is_step_name, pointed_step
from shardfmt.interop.formats import format_of
from shardfmt.interop.hf.files import attach_companions
from shardfmt.interop.mounting import mount
from shardfmt.interop.rank_files.merge import RankMerger, per_rank_value
from shardfmt.interop.rank_files.read import RankFiles, check_complete, group_rank_files, read_group
from shardfmt.interop.single_file.read import open_file
from shardfmt.interop.single_file.safetensors import MODEL, refuse_pointer
from shardfmt.interop.torch_save.flatten import add_tree
from shardfmt.interop.torch_save.read import read_torch_file, small_read_threads
from shardfmt.interop.trainers.models import has_model, is_weight_file, mount_model, open_model
from shardfmt.storage import Listing, Store

_OPTIMIZER = "optimizer"
_TRAINER_STATE = "trainer_state.json"
_TRAINING_ARGS = "training_args.bin"
_DEEPSPEED_POINTER = "latest"
_FIRST_DEEPSPEED_TAG = "pytorch_model"  # Accelerate's. With several models, the pointer names the last
_DIFFUSERS_LORA = "pytorch_lora_weights.safetensors"  # what its LoRA scripts save in place of the models

# The stem of a file or subfolder with one object, and the object's number among those of its kind.
_STEM = re.compile(
    r"(?P<kind>model|pytorch_model|pytorch_model_fsdp|optimizer|scheduler|scaler|sampler|dl_state_dict"
    r"|custom_checkpoint)(?:_(?P<number>\d{1,6}))?"
)
_ENDINGS = ("pt", "bin", "pkl", "safetensors")
_GENERATORS = re.compile(r"(?P<name>rng_state|random_states)(?:_(?P<rank>\d{1,6}))?\.(?:pth|pkl)")
_MODEL_SIGNS = re.compile(rf"pytorch_model_fsdp.*|{_DEEPSPEED_POINTER}")

_Reader = Callable[[Source, str], None]
"""Enters one object in an empty source, under the given name."""


def has_weights(listing: Listing) -> bool:
    """Whether a Trainer's folder has a model in any form. Its output folder may have only its state."""
    return has_model(listing) or any(map(_MODEL_SIGNS.fullmatch, [*listing.files, *listing.folders]))


def open_trainer(store: Store, listing: Listing) -> Source:
    """A `checkpoint-N` of transformers' Trainer."""
    source = _open(store, listing, "transformers")
    catalogue = source.catalogue
    for name in (_TRAINER_STATE, _TRAINING_ARGS):  # the second is a pickled object, which is carried as bytes
        if name in listing.files:
            catalogue.attachments[name] = Blob(name)
            catalogue.read_files.add(name)
    if _TRAINER_STATE in listing.files:
        with _stepping_over(catalogue, "trainer_state", []):
            data = store.read(_TRAINER_STATE, MAX_TYPED_BYTES)
            with reading_file(store.url(_TRAINER_STATE)):
                read_typed_json(data)
    return source


def open_accelerate(store: Store, listing: Listing) -> Source:
    """A folder of Accelerate's `save_state`."""
    return _open(store, listing, "accelerate")


def _open(store: Store, listing: Listing, trainer: str) -> Source:
    source = DcpSource(store, Catalogue(trainer, "", trainer=trainer))
    catalogue = source.catalogue
    objects = _objects(listing)
    if _DEEPSPEED_POINTER in listing.files:
        _add_deepspeed(source, listing)
    if has_model(listing):
        _add_model(source, listing, {path for _, paths, _ in objects for path in paths})
    taken = {name.partition("/")[0] for name in catalogue.names()}
    for name, paths, reader in objects:
        if name in taken:
            catalogue.left_behind.update(dict.fromkeys(paths, f"{name} is read from another file"))
            continue
        taken.add(name)
        if name == MODEL:  # without it, nothing is worth rescuing
            _add_object(source, name, reader)
        else:
            with _stepping_over(catalogue, name, paths):
                _add_object(source, name, reader)
    if MODEL not in taken:
        _add_models_in_subfolders(source, listing)
    attach_companions(source, listing)
    if "scheduler" in taken and _OPTIMIZER not in taken:
        catalogue.notices.append("it has a scheduler but no optimizer, so a file may be missing")
    return source


def _add_model(source: Source, listing: Listing, others: set[str]) -> None:
    """The model in the form that `from_pretrained` reads, unless DeepSpeed's files have given it already."""
    catalogue = source.catalogue
    hidden = {*others, _TRAINER_STATE, _TRAINING_ARGS, _DEEPSPEED_POINTER}
    files = {name: size for name, size in listing.files.items() if name not in hidden}
    if catalogue.tensors:
        copies = filter(is_weight_file, files)
        catalogue.left_behind.update(dict.fromkeys(copies, "the weights are read from DeepSpeed's files"))
        return
    model = open_model(source.store, Listing(files, [])).catalogue
    catalogue.format = model.format
    mount(catalogue, model, "")


def _add_deepspeed(source: Source, listing: Listing) -> None:
    store, catalogue = source.store, source.catalogue
    catalogue.read_files.add(_DEEPSPEED_POINTER)
    try:
        folder = _FIRST_DEEPSPEED_TAG
        if folder not in listing.folders:
            folder = pointed_step(store, listing, _DEEPSPEED_POINTER)
        inner = _open_subfolder(store, folder)
    except (DamagedError, NotFoundError, UnsupportedError) as error:
        if not has_model(listing):
            raise
        catalogue.values[_OPTIMIZER] = UnreadableValue(str(error), not isinstance(error, UnsupportedError))
        return
    catalogue.format = inner.format
    mount(catalogue, inner, folder)


def _add_models_in_subfolders(source: Source, listing: Listing) -> None:
    """Models that `save_pretrained` has put in subfolders, as for diffusers or PEFT's named adapters."""
    for folder in listing.folders:
        inside = source.store.list(folder)
        if has_model(inside) and not is_step_name(folder):
            mount_model(source, folder, inside)
    if _DIFFUSERS_LORA in listing.files:
        _add_object(source, MODEL, partial(_read_file, _DIFFUSERS_LORA))


def _add_object(source: Source, name: str, reader: _Reader) -> None:
    """An object is read apart, so that nothing of it stays in the catalogue if that fails."""
    apart = Source(source.store, Catalogue("", ""))
    reader(apart, name)
    mount(source.catalogue, apart.catalogue, "")


@contextmanager
def _stepping_over(catalogue: Catalogue, name: str, paths: list[str]) -> Iterator[None]:
    """Note a file that cannot be read under `name`, and go on: the weights beside it are still of use."""
    try:
        yield
    except (DamagedError, NotFoundError, UnsupportedError) as error:
        catalogue.values[name] = UnreadableValue(str(error), damaged=not isinstance(error, UnsupportedError))
        catalogue.left_behind.update(dict.fromkeys(paths, str(error)))


def _name_of(stem: str) -> str | None:
    """The name of the object in a file or subfolder. FSDP numbers its first object too, and we do not."""
    match = _STEM.fullmatch(stem)
    if match is None:
        return None
    if match["kind"] == "custom_checkpoint":
        return stem
    kind = MODEL if MODEL in match["kind"] else match["kind"]
    number = int(match["number"] or 0)
    return f"{kind}_{number}" if number else kind


def _objects(listing: Listing) -> list[tuple[str, list[str], _Reader]]:
    """The name, the paths and the reader of each object, but for a model that `open_model` reads."""
    found: list[tuple[str, list[str], _Reader]] = []
    generators: dict[str, dict[int, str]] = {}
    for file in sorted(listing.files):
        stem, _, ending = file.rpartition(".")
        if match := _GENERATORS.fullmatch(file):
            generators.setdefault(match["name"], {})[int(match["rank"] or 0)] = file
        elif ending in _ENDINGS and (name := _name_of(stem)) and not is_weight_file(file):
            found.append((name, [file], partial(_read_file, file)))
    for folder in sorted(listing.folders):
        if folder[-1].isdigit() and (name := _name_of(folder)):
            found.append((name, [f"{folder}/"], partial(_read_folder, folder)))
    for stem, group in group_rank_files(listing.files).items():
        if name := _name_of(stem):
            found.append((name, list(group.files.values()), partial(_read_rank_files, group)))
    for name, files in generators.items():
        found.append((name, list(files.values()), partial(_read_generators, files)))
    return sorted(found, key=lambda item: not item[0].startswith(MODEL))


def _read_file(file: str, source: Source, name: str) -> None:
    size = source.store.size(file) or 0
    refuse_pointer(source.store, file, size)
    if file.endswith(".safetensors"):
        inner = open_file(source.store, file, size)
        mount(source.catalogue, inner.catalogue, "", {MODEL: name})
    else:
        add_tree(source, {name: read_torch_file(source.store, file)})
        source.catalogue.read_files.add(file)


def _open_subfolder(store: Store, folder: str) -> Catalogue:
    listing = store.list(folder)
    format = format_of(listing)
    if format is None:
        raise damaged(store.url(folder), "it holds no finished checkpoint of DCP or DeepSpeed")
    return format.open_folder(store.child(folder), listing).catalogue


def _read_folder(folder: str, source: Source, name: str) -> None:
    """A DCP folder with `model` or `optimizer`, or DeepSpeed's with both.

    Its keys get the object's number.
    """
    inner = _open_subfolder(source.store, folder)
    _, underscore, number = name.partition("_")
    keys = {item.partition("/")[0] for item in inner.names()}
    mount(source.catalogue, inner, folder, {key: key + underscore + number for key in keys})


def _read_rank_files(group: RankFiles, source: Source, name: str) -> None:
    merger = RankMerger(source)
    tree = merger.merge(read_group(source, group), group.files)
    check_complete(source, merger)
    merger.add({name: tree})


def _read_generators(files: dict[int, str], source: Source, name: str) -> None:
    store = source.store
    trees = run_all(partial(read_torch_file, store), files.values(), small_read_threads(store))
    states = dict(zip(files, trees, strict=True))
    source.catalogue.values[name] = per_rank_value(source, states, files)
    source.catalogue.read_files.update(files.values())
    # That is no damage: each node may have saved to a disk of its own.
    if lacking := [rank for rank in range(max(files)) if rank not in files]:
        source.catalogue.notices.append(f"the folder has no {name} of {name_ranks(lacking)}")
