import argparse
import os
import pickle
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PurePosixPath

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfmt.errors import DamagedError
from shardfmt.interop.torch_save.unpickler import Refused, unpickle

PROTOCOLS = [2, 3, 4, 5]
KEYS = st.integers(-(2**63), 2**63) | st.text() | st.binary() | st.tuples(st.integers(0, 9), st.text())
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.sets(KEYS, max_size=3)
    ),
    max_leaves=12,
)


@given(PLAIN, st.sampled_from(PROTOCOLS))
def test_plain_data_is_what_python_pickled(value, protocol):
    assert unpickle(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_allowed_classes(protocol):
    values = [
        OrderedDict(b=1, a=2),
        Counter({3: 1, 7: 2}),
        deque([1, 2], maxlen=5),
        frozenset({1, "a"}),
        bytearray(b"\x00\xff"),
        bytearray(),
        1 + 2j,
        PurePosixPath("/a/b"),
        2**3000,
        numpy.float32(1.5),
        numpy.dtype("<i2"),
    ]
    found = unpickle(pickle.dumps(values, protocol))
    assert found == values
    assert list(map(type, found)) == list(map(type, values))
    assert found[2].maxlen == 5
    assert unpickle(pickle.dumps(defaultdict(list, a=[1]), protocol)) == {"a": [1]}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_numpy_arrays(protocol):
    grid = numpy.arange(6).reshape(2, 3)
    for array in (grid, numpy.asfortranarray(grid), grid.astype(">f4"), grid[:0], numpy.array(["é", "bc"])):
        found = unpickle(pickle.dumps(array, protocol))
        assert (found.shape, found.tolist()) == (array.shape, array.tolist())
    assert "dtype O" in unpickle(pickle.dumps(numpy.array([{}, 1]), protocol)).name


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_refused_object_is_named_and_never_run(tmp_path, protocol):
    value = {"run": MakesFolder(str(tmp_path / "ran")), "args": argparse.Namespace(a=1), "kind": set, "n": 3}
    found = unpickle(pickle.dumps(value, protocol))
    assert not (tmp_path / "ran").exists()
    assert found["run"].name.endswith(".mkdir")
    assert found["args"] == Refused("argparse.Namespace")
    assert (found["kind"].name, found["n"]) == ("builtins.set", 3)


def test_a_named_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_pickle.py").write_text("def thing(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert unpickle(b"\x80\x02cnamed_by_a_pickle\nthing\n)R.") == Refused("named_by_a_pickle.thing")
    assert "named_by_a_pickle" not in sys.modules


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"K\x01", id="no stop"),
        pytest.param(b"\x8e" + b"\xff" * 8 + b".", id="endless bytes"),
        pytest.param(b"X\xff\xff\xff\x7fab.", id="endless text"),
        pytest.param(b"j\xff\xff\xff\xff.", id="unknown memo"),
        pytest.param(b"cbuiltins\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85R.", id="bytearray of a terabyte"),
        pytest.param(b"c_codecs\nencode\n\x8c\x01a\x8c\x05rot13\x86R.", id="another codec"),
        pytest.param(b"ctorch\nfloat32\n}\x8c\x04bitsK\x01sb.", id="state for a dtype"),
        pytest.param(b"cbuiltins\nset\n}\x8c\x04makeNsb.", id="state for a stand-in"),
        pytest.param(b"ctorch\nfloat32\n)R.", id="call of a dtype"),
        pytest.param(b"}]Ns.", id="list as a key"),
        pytest.param(b"NQ.", id="persistent id"),
        pytest.param(b"\x82\x01.", id="extension registry"),
        pytest.param(b"cnumpy.core.multiarray\n_reconstruct\n)R.", id="array without state"),
    ],
)
def test_invalid_pickles_are_damage(data):
    with pytest.raises(DamagedError):
        unpickle(data)


def test_a_huge_memo_index_costs_nothing():
    assert unpickle(b"K\x07r\xff\xff\xff\xff0j\xff\xff\xff\xff.") == 7


def test_cycles_and_depth_are_cut():
    loop = [1]
    loop.append(loop)
    first, second = unpickle(pickle.dumps(loop))
    assert first == 1
    assert "contains itself" in second.reason
    node, depth = unpickle(b")" + b"\x85" * 100_000 + b"."), 0
    while type(node) is tuple:
        node, depth = node[0], depth + 1
    assert isinstance(node, Refused)
    assert depth == 128


DOUBLING = b")" + b"q\x00h\x00\x86" * 100


@pytest.mark.parametrize("key", [b")" + b"\x85" * 100_000, DOUBLING, pickle.dumps(2**61 * 2**70, 2)[2:-1]])
def test_keys_that_are_slow_to_hash_are_refused(key):
    (found,) = unpickle(b"}" + key + b"Ns.")
    assert found.name == "a key"


@pytest.mark.parametrize(
    "data",
    [
        DOUBLING + b".",
        pickle.dumps(["x" * 100_000] * 5000),
        b"cbuiltins\nset\nq\x01](" + b"K\x01" * 20_000 + b"e\x85q\x02" + b"h\x01h\x02R" * 5000 + b".",
    ],
    ids=["containers", "text", "calls"],
)
def test_shared_references_cannot_blow_up(data):
    with pytest.raises(DamagedError, match="so often"):
        unpickle(data)


def test_mutated_pickles_give_data_or_damage():
    value = [OrderedDict(a=deque([1.0])), numpy.arange(3), numpy.int8(1), {(1, "a"): {b"x"}}, Counter("ab")]
    generator, outcomes = random.Random(0), Counter()
    for _ in range(3000):
        data = bytearray(pickle.dumps(value, generator.choice(PROTOCOLS)))
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.choice(data)
        try:
            unpickle(bytes(data))
            outcomes["read"] += 1
        except DamagedError:
            outcomes["refused"] += 1
    assert outcomes.keys() == {"read", "refused"}
