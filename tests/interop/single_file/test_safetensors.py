"""The safetensors library is the judge of which headers are valid."""

import pytest
import safetensors
import torch
from safetensors import SafetensorError, safe_open

import shardfmt as sf

ENTRY = '{"dtype":"U8","shape":[2],"data_offsets":[0,2]}'


def written(tmp_path, header, data=b"\x07\x09", name="file"):
    (tmp_path / name).write_bytes(len(header.encode()).to_bytes(8, "little") + header.encode() + data)
    return tmp_path / name


@pytest.mark.parametrize(
    "header",
    [
        f' \n{{"a":{ENTRY}}}',
        f'{{"a":{ENTRY}}}\r\n\t',
        f'{{"a":{{"dtype":"I8","shape":[5],"data_offsets":[0,5]}},"a":{ENTRY}}}',
        '{"a":["U8",[2],[0,2]]}',
        '{"a":{"dtype":{"U8":null},"shape":[2],"data_offsets":[0,2]}}',
        f'{{"a":{{"more":{{"x":1,"x":2}},{ENTRY[1:]}}}',
        f'{{"__metadata__":null,"a":{ENTRY}}}',
        f'{{"__metadata__":{{"k":"1","k":"2"}},"a":{ENTRY}}}',
    ],
)
def test_unusual_spellings_are_read(tmp_path, header):
    path = written(tmp_path, header)
    with safe_open(path, "pt") as file:
        assert sf.open(path).read("model/a").tolist() == file.get_tensor("a").tolist() == [7, 9]
    assert sf.verify(path).tensors == 1


@pytest.mark.parametrize(
    ("key", "dtype", "shape", "size"),
    [
        ("odd", "F6_E2M3", [4], 3),
        ("odd", "F4", [2, 1], 1),
        ("odd", "U8", [1] * 40, 1),
        ("odd", "U8", [0, 2**64 - 1], 0),
        ("o" * 5000, "U8", [1], 1),
    ],
    ids=["six bits", "half a byte a row", "forty dimensions", "endless and empty", "long key"],
)
def test_an_entry_that_we_cannot_hold_is_named_and_costs_no_other(tmp_path, key, dtype, shape, size):
    entry = f'{{"dtype":"{dtype}","shape":{shape},"data_offsets":[2,{2 + size}]}}'
    path = written(tmp_path, f'{{"a":{ENTRY},"{key}":{entry}}}', b"\x07\x09" + bytes(size))
    with safe_open(path, "pt") as file:
        assert set(file.keys()) == {"a", key}
    assert sf.open(path).read("model/a").tolist() == [7, 9]
    assert key[:3] in sf.verify(path).notices[1]


def test_verify_refuses_what_the_library_does(tmp_path):
    path = written(tmp_path, f'{{"a":{{"dtype":"I8",{ENTRY[1:]}}}')
    with pytest.raises(SafetensorError, match="duplicate field"):
        safe_open(path, "pt")
    with pytest.raises(sf.DamagedError, match=r"library refuses it.*duplicate field"):
        sf.verify(path)


def test_the_library_opens_our_own_data_files_too(tmp_path, monkeypatch):
    sf.save({"w": torch.ones(2)}, tmp_path / "ours")
    opened = []
    monkeypatch.setattr(
        safetensors, "safe_open", lambda path, **how: opened.append(path) or safe_open(path, **how)
    )
    sf.verify(tmp_path / "ours")
    assert opened == [str(path) for path in (tmp_path / "ours").glob("*/*.safetensors")] != []


def test_metadata_that_is_not_carried_over_is_named(tmp_path):
    path = written(tmp_path, f'{{"__metadata__":{{"format":"pt","ss_network_alpha":"8"}},"a":{ENTRY}}}')
    (notice,) = sf.reshard(path, tmp_path / "ours").notices
    assert notice.startswith("'ss_network_alpha' is left behind")
