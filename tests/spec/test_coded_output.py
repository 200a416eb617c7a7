"""shardfmt writes format 1.1 as it is specified, and decodes no more than a block has."""

import json
import tracemalloc

import pytest
import torch

import shardfmt as sf
from shardfmt.format.dtypes import BY_CODE
from tools import second_reader
from tools.conformance import corpus
from tools.conformance.descriptions import build_tensor
from tools.conformance.generate.valid_coded import codable
from tools.conformance.run import SCHEMA


def manifest_in(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def test_the_second_reader_decodes_every_dtype_that_we_compress(tmp_path):
    records = [
        {"name": code, "dtype": code, "shape": [40_000], "data": codable(code, code, 40_000).tobytes().hex()}
        for code in BY_CODE
    ]
    state = {record["name"]: build_tensor(record) for record in records}
    sf.save(state, tmp_path, compress=True)
    manifest = manifest_in(tmp_path)
    SCHEMA.validate(manifest)
    assert (manifest["version"], manifest["required_features"]) == ("1.1", ["coded"])
    assert all(file["size"] < file["coded"]["plain_size"] for file in manifest["files"])
    assert second_reader.answer({"op": "read", "path": str(tmp_path)})["ok"]["tensors"] == records


def test_a_save_without_options_is_format_1_0(tmp_path):
    sf.save({"w": torch.zeros(4096)}, tmp_path)
    manifest = manifest_in(tmp_path)
    assert (manifest["version"], manifest["required_features"]) == ("1.0", [])


@pytest.mark.parametrize(
    "name", ["cod-10-states-a-terabyte", "cod-10-honest-bomb", "cod-10-lying-bomb", "cod-11-huge-count"]
)
def test_a_block_never_decodes_to_more_than_its_size(name, tmp_path):
    """Each of these blocks has 400 plain bytes, and a frame that states or holds at least 11 MB."""
    corpus.write_files(corpus.files_of(f"invalid/{name}", corpus.CORPUS_1_1), tmp_path)

    def read():
        with pytest.raises(sf.DamagedError):
            sf.open(tmp_path / "step-1").read("w")

    read()  # so that imports do not count
    tracemalloc.start()
    try:
        read()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20
