"""Where each data replica stood at a step. A replica records that by itself, with no process group."""

from functools import partial

from shardfmt.engine.run import read_record
from shardfmt.errors import NotFoundError, UsageError
from shardfmt.format import run
from shardfmt.format.progress import DataPosition, record_from
from shardfmt.format.strict_json import brief
from shardfmt.manager.arguments import whole_number
from shardfmt.storage import Store


def write_position(store: Store, step: int, replica: int, position: DataPosition) -> None:
    step, replica = whole_number(step, "a step"), whole_number(replica, "a replica")
    if not isinstance(position, DataPosition):
        raise UsageError(f"a position is a DataPosition, not {brief(position)}")
    try:
        data = run.encode_position(step, replica, position.state_dict())
        _decode(step, replica, data)  # what cannot be read back is refused now, and not at the resume
    except (TypeError, ValueError) as error:
        raise UsageError(f"the position of replica {replica} cannot be stored: {error}") from None
    if len(data) > run.MAX_RECORD_BYTES:
        raise UsageError(f"the position has {len(data)} bytes, and the limit is {run.MAX_RECORD_BYTES}")
    store.publish(run.position_path(step, replica), [data], len(data), overwrite=True)


def read_position(store: Store, step: int, replica: int) -> DataPosition:
    step, replica = whole_number(step, "a step"), whole_number(replica, "a replica")
    try:
        return read_record(store, run.position_path(step, replica), partial(_decode, step, replica))
    except NotFoundError:
        raise NotFoundError(
            f"replica {replica} recorded no position at step {step} of {store.url()}; "
            "each replica must call save_position before that step is saved"
        ) from None


def _decode(step: int, replica: int, data: bytes) -> DataPosition:
    return record_from(DataPosition, run.decode_position(data, step, replica))
