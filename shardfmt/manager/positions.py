"""Where each data replica stood at a step. A replica records that by itself, with no process group."""

from functools import partial

from shardfmt.errors import NotFoundError, UsageError
from shardfmt.format.strict_json import short_repr
from shardfmt.format.training_metadata import DataPosition, record_from
from shardfmt.manager.arguments import whole_number
from shardfmt.runs import records
from shardfmt.runs.files import read_record, write_record
from shardfmt.runs.names import position_path
from shardfmt.storage import Store


def write_position(store: Store, step: int, replica: int, position: DataPosition) -> None:
    step, replica = whole_number(step, "a step"), whole_number(replica, "a replica")
    if not isinstance(position, DataPosition):
        raise UsageError(f"a position is a DataPosition, not {short_repr(position)}")
    try:
        data = records.encode_position(step, replica, position.state_dict())
        _decode(step, replica, data)  # what cannot be read back is refused now, and not at the resume
    except (TypeError, ValueError) as error:
        raise UsageError(f"the position of replica {replica} cannot be stored: {error}") from None
    if len(data) > records.MAX_RECORD_BYTES:
        raise UsageError(f"the position has {len(data)} bytes, and the limit is {records.MAX_RECORD_BYTES}")
    write_record(store, position_path(step, replica), data)


def read_position(store: Store, step: int, replica: int) -> DataPosition:
    step, replica = whole_number(step, "a step"), whole_number(replica, "a replica")
    try:
        return read_record(store, position_path(step, replica), partial(_decode, step, replica))
    except NotFoundError:
        raise NotFoundError(
            f"replica {replica} recorded no position at step {step} of {store.url()}; "
            "each replica must call save_position before that step is saved"
        ) from None


def _decode(step: int, replica: int, data: bytes) -> DataPosition:
    return record_from(DataPosition, records.decode_position(data, step, replica))
