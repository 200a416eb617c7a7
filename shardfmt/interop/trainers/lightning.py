"""Lightning's checkpoints.

A `.ckpt` file is one of `torch.save`, and a sharded one is a folder, read here.
"""

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, NotFoundError, UnsupportedError
from shardfmt.format.catalogue import InlineValue, UnreadableValue
from shardfmt.interop.dcp.metadata import METADATA
from shardfmt.interop.dcp.read import open_dcp
from shardfmt.interop.detect import open_source
from shardfmt.interop.torch_save.flatten import add_tree, named_children
from shardfmt.interop.torch_save.read import read_torch_file
from shardfmt.storage import Listing, Store

_META = "meta.pt"


def is_sharded(listing: Listing) -> bool:
    return METADATA in listing.files


def open_lightning(store: Store, listing: Listing) -> Source:
    """DCP holds the model and the optimizers, and `meta.pt` all else. Both keep their own keys."""
    source = open_dcp(store)
    catalogue = source.catalogue
    catalogue.trainer = "lightning"
    try:
        rest = named_children(read_torch_file(store, _META))
        if rest is None:
            raise UnsupportedError(f"{store.url(_META)} holds no dict with names as its keys")
    except (DamagedError, UnsupportedError) as error:  # the weights are still of use
        catalogue.values[_META] = UnreadableValue(str(error), damaged=isinstance(error, DamagedError))
        catalogue.left_behind[_META] = str(error)
        return source
    for key in rest.keys() & {name.partition("/")[0] for name in catalogue.names()}:
        del rest[key]
        catalogue.left_behind[f"{key} of {_META}"] = "DCP's files have an item of the same name"
    add_tree(source, rest)
    catalogue.read_files.add(_META)
    return source


def saved_step(checkpoint: Store) -> int | None:
    """The step of a checkpoint whose name does not say it, such as `last.ckpt`. None if it has none."""
    try:
        step = open_source(checkpoint).catalogue.values.get("global_step")
    except (NotFoundError, UnsupportedError):
        return None
    if isinstance(step, InlineValue) and type(step.tree) is int:
        return step.tree
    return None
