import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from shardfmt.layout import Copy
from shardfmt.layout.boxes import partition


def moves(copy):
    return [
        (
            copy.source + sum(i * s for i, s in zip(index, copy.source_strides, strict=True)),
            copy.target + sum(i * s for i, s in zip(index, copy.target_strides, strict=True)),
        )
        for index in itertools.product(*map(range, copy.size))
    ]


@settings(max_examples=500)
@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(2, 4), st.integers(0, 50)), max_size=3),
    st.integers(0, 60),
    st.integers(0, 60),
)
def test_clipping_keeps_exactly_the_elements_in_range(dims, low, length):
    source_strides, size, target_strides = zip(*sorted(dims, reverse=True), strict=True) if dims else [()] * 3
    copy = Copy(size, 5, source_strides, 7, target_strides)
    kept = [move for part in copy.clip(low, low + length) for move in moves(part)]
    assert sorted(kept) == sorted(move for move in moves(copy) if low <= move[0] < low + length)


intervals = st.lists(st.integers(0, 5), min_size=2, max_size=2, unique=True).map(sorted).map(tuple)


@given(st.lists(st.tuples(intervals, intervals), max_size=5))
def test_a_partition_tells_which_boxes_hold_each_element(boxes):
    found = [
        (point, list(members))
        for cell, members in partition((5, 5), boxes)
        for point in itertools.product(*(range(*bounds) for bounds in cell))
    ]
    expected = [
        ((x, y), [i for i, (a, b) in enumerate(boxes) if x in range(*a) and y in range(*b)])
        for x, y in itertools.product(range(5), repeat=2)
    ]
    assert sorted(found) == expected
