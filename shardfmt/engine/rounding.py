"""Rounds float32 to a 16-bit dtype exactly as torch does, with numpy alone."""

from shardfmt.format.dtypes import BY_NAME, DType

F32, BF16, F16 = BY_NAME["float32"], BY_NAME["bfloat16"], BY_NAME["float16"]

_BF16_NAN = 0x7FC0


def round_float32(data: bytes | memoryview, dtype: DType) -> memoryview:
    """The bytes of float32 values as bfloat16 or float16, with ties rounded to even."""
    import numpy  # slow to import, and most commands never get here

    values = numpy.frombuffer(data, "<f4")
    if dtype == F16:
        with numpy.errstate(over="ignore", invalid="ignore"):  # infinity is what training had there too
            return values.astype("<f2").view("u1").data
    # bfloat16 is the upper half of a float32. Adding just under half of the lower half's range carries into
    # the upper half when rounding goes up, and the upper half's last bit tips an exact tie to even.
    bits = values.view("<u4")
    last_bit = (bits >> 16) & 1
    rounded = ((bits + 0x7FFF + last_bit) >> 16).astype("<u2")
    rounded[numpy.isnan(values)] = _BF16_NAN
    return memoryview(rounded.view("u1"))
