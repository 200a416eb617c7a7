"""The quick ways to read and write JSON give just what the standard library gives."""

import json
import random

import pytest

from shardfmt.errors import DamagedError
from shardfmt.format.limits import MAX_JSON_DEPTH
from shardfmt.format.strict_json import dumps, dumps_records, loads


def test_records_are_spelt_as_by_the_standard_library():
    characters = [chr(code) for code in [*range(0x180), 0x2028, 0xFFFF, 0x1F600, 0x10FFFF]]
    for text in [*characters, "".join(characters), "lone \ud800"]:
        tree = {text: [text, 2**53, -1, None, True, (0, 1)]}
        assert dumps_records(tree) == dumps(tree)


@pytest.mark.parametrize(
    "text",
    [
        '{"a":1,"a":1}',
        '{"a":1,"\\u0061":2}',
        '[{"x":{"a":":","b":0,"a":":"}}]',
        '{"a":1,"a":"\\u003a"}',  # the escape makes up for the colon that goes with the first key
        '{"a":1,"a":"\\u003A"}',
        '{"a":{"b":1},"a":{"b":1}}',
    ],
)
def test_a_duplicate_key_is_refused(text):
    with pytest.raises(DamagedError, match="'a' appears twice"):
        loads(text.encode())


@pytest.mark.parametrize(
    "data",
    [
        b"NaN",
        b"[-Infinity]",
        b"1e999",
        b'"\\ud800"',
        b'"\\udc00x"',
        b'"\xed\xa0\x80"',
        b'"\xff"',
        b'"\n"',
        b"",
    ],
)
def test_what_is_not_json_is_refused(data):
    with pytest.raises(DamagedError, match="not valid JSON"):
        loads(data)


@pytest.mark.parametrize(
    "text", ["-0", "-0.0", "1E5", "1e-400", "5e-324", "-9223372036854775809", "9" * 20, "1" * 60, '"\\u003a"']
)
def test_unusual_numbers_and_escapes_keep_their_type_and_value(text):
    assert repr(loads(text.encode())) == repr(json.loads(text))


def test_depth_counts_brackets_outside_strings():
    deepest = "[" * MAX_JSON_DEPTH + '"[[\\"{\\\\"' + "]" * MAX_JSON_DEPTH
    assert loads(deepest.encode()) == json.loads(deepest)
    with pytest.raises(DamagedError, match="nested"):
        loads(f"[{deepest}]".encode())


def test_altered_text_is_read_as_by_the_standard_library():
    def unique(pairs):
        if len(dict(pairs)) < len(pairs):
            raise ValueError
        return dict(pairs)

    generator = random.Random(0)
    outcomes = set()
    for _ in range(5000):
        text = list('{"a":[1.5,-20,{"b":"x:\\n","a":null}],"b":{"a":0,"b":true}}')
        for _ in range(generator.randint(1, 2)):
            text[generator.randrange(len(text))] = generator.choice('ab01:,"\\ {}[].-+\t')
        data = "".join(text).encode()
        try:
            expected = json.loads(data, object_pairs_hook=unique)
        except ValueError:
            outcomes.add("refused")
            with pytest.raises(DamagedError):
                loads(data)
        else:
            outcomes.add("read")
            assert repr(loads(data)) == repr(expected)
    assert outcomes == {"read", "refused"}
