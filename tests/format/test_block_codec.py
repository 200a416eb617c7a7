import numpy
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfmt as sf
from shardfmt.format.block_codec import decode_block, encode_block
from shardfmt.format.coded_table import Method


def plain_decode(method, stored, count, itemsize, base):
    """The stored forms, decoded with Python integers, one element at a time."""
    rest = bytes(stored)

    def take(nbytes):
        nonlocal rest
        taken, rest = rest[:nbytes], rest[nbytes:]
        return taken

    def planes(count, width):
        rows = [take(int.from_bytes(take(4), "little")) for _ in range(width)]
        rows = [row if len(row) == count else zstandard.decompress(row) for row in rows]
        return [int.from_bytes(bytes(element), "little") for element in zip(*rows, strict=True)]

    def added(old, zigzag):
        return (old + (zigzag // 2 if zigzag % 2 == 0 else -(zigzag + 1) // 2)) % (1 << 8 * itemsize)

    if method is Method.RAW:
        return numpy.frombuffer(rest, f"<u{itemsize}").tolist()
    if method is Method.PLANES:
        return planes(count, itemsize)
    elements = base.tolist()
    if method is Method.DIFFERENCE:
        return list(map(added, elements, planes(count, itemsize)))
    if method is Method.SPARSE:
        changes, index = int.from_bytes(take(4), "little"), -1
        for gap, zigzag in zip(planes(changes, 4), planes(changes, itemsize), strict=True):
            index += gap + 1
            elements[index] = added(elements[index], zigzag)
    return elements


def weights(count, itemsize, seed):
    """Random elements whose top byte takes few values, as an exponent does."""
    generator = numpy.random.default_rng(seed)
    data = generator.integers(0, 256, (count, itemsize), "u1")
    data[:, -1] = generator.choice([0, 1, 127, 128, 255], count)
    return data.view(f"<u{itemsize}").ravel()


def changed(base, share, spread, seed):
    generator = numpy.random.default_rng(seed)
    steps = generator.choice([-1, 1], len(base)) * generator.integers(1, spread + 1, len(base))
    return base + numpy.where(generator.random(len(base)) < share, steps, 0).astype(base.dtype)


@settings(max_examples=150)
@given(
    st.integers(1, 3000),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([None, 0, 0.01, 0.3, 1]),
    st.sampled_from([1, 1000, 1 << 62]),
    st.integers(0, 99),
)
def test_a_block_is_stored_in_the_specified_form_and_never_grows(count, itemsize, share, spread, seed):
    base = weights(count, itemsize, seed)
    elements = changed(base, share or 0, spread, seed)
    base_bytes = None if share is None else base.tobytes()
    method, stored = encode_block(elements.tobytes(), itemsize, base_bytes)
    assert len(stored) <= elements.nbytes
    assert plain_decode(method, stored, count, itemsize, base) == elements.tolist()
    assert decode_block(method, stored, elements.nbytes, itemsize, base_bytes) == elements.tobytes()


def test_each_method_is_chosen_where_it_pays():
    base = weights(50_000, 2, 0)
    noise = numpy.random.default_rng(1).bytes(base.nbytes)
    assert encode_block(noise, 2) == (Method.RAW, noise)
    blocks = {
        Method.SAME: base,
        Method.SPARSE: changed(base, 0.01, 1, 0),
        Method.DIFFERENCE: changed(base, 1, 3, 0),
        Method.PLANES: weights(50_000, 2, 5),
    }
    for method, block in blocks.items():
        assert encode_block(block.tobytes(), 2, base.tobytes())[0] is method


def plane(data):
    return len(data).to_bytes(4, "little") + data


SIZELESS = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(1000))
BAD_PLANES = {
    "a bomb": plane(zstandard.compress(bytes(1 << 24))),
    "too few bytes": plane(zstandard.compress(bytes(999))),
    "no stated size": plane(SIZELESS),
    "two frames": plane(zstandard.compress(bytes(1000)) * 2),
    "a cut frame": plane(zstandard.compress(bytes(range(250)) * 4)[:-3]),
    "no frame": plane(b"abc"),
    "longer than raw": plane(bytes(1001)),
    "cut short": plane(bytes(1000))[:-1],
    "bytes after the end": plane(bytes(1000)) + b"x",
}


@pytest.mark.parametrize("case", BAD_PLANES)
def test_a_block_cannot_decode_to_another_size(case):
    with pytest.raises(sf.DamagedError):
        decode_block(Method.PLANES, BAD_PLANES[case], 1000, 1)


@pytest.mark.parametrize(("changes", "gap"), [(1, 10), (1, (1 << 32) - 1), (0, 0), (1 << 31, 0)])
def test_a_sparse_delta_stays_within_its_block(changes, gap):
    gaps = b"".join(plane(bytes([byte])) for byte in gap.to_bytes(4, "little"))
    with pytest.raises(sf.DamagedError):
        decode_block(Method.SPARSE, changes.to_bytes(4, "little") + gaps + plane(b"\x02"), 10, 1, bytes(10))
