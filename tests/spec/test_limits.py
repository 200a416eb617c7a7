"""Limits whose cases are too large for the corpus, small files that claim much, and the writer's side."""

import collections
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import shardfmt as sf
from shardfmt.format import limits
from tools.conformance.corpus import write_files
from tools.conformance.generate.arrays import layout
from tools.conformance.generate.draft import FILE, Draft, hint, mesh, nested, one_tensor, put, split

# Under this cap, work in proportion to what a file claims would end in a MemoryError.
CAPPED = """
import json, resource, sys
import numpy, shardfmt as sf

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30), resource.getrlimit(resource.RLIMIT_AS)[1]))
for operation in (sf.inspect, sf.verify, lambda path: sf.reshard(path, path + "-output")):
    try:
        operation(sys.argv[1])
        print(json.dumps("ok"))
    except sf.CheckpointError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


def _outcomes(draft, folder):
    """Of inspect, verify and reshard."""
    path = write_files(draft.render(), folder / "source")
    done = subprocess.run([sys.executable, "-c", CAPPED, path], check=True, stdout=subprocess.PIPE)
    return [json.loads(line) for line in done.stdout.splitlines()]


def _open(draft, folder):
    return sf.open(write_files(draft.render(), folder))


def _fifty_million_pieces(**claims):
    count = 5000
    draft = Draft().tensor("w", "U8", [count], hint=hint(mesh(tp=count), split("tp")))
    manifest = draft.manifest
    manifest["layouts"] = [layout([count], [index]) for index in range(count)]
    manifest["placements"][0]["pieces"] = [[index, index // 100] for index in range(count)]
    manifest["tensors"] = [manifest["tensors"][0] | {"name": str(index)} for index in range(10_000)]

    def with_files(manifest):
        return manifest | {"files": [manifest["files"][0] | {"path": f"f{i}", **claims} for i in range(50)]}

    return draft.edited(edit_manifest=with_files)


def test_more_pieces_than_the_headers_could_list(tmp_path):
    with pytest.raises(sf.DamagedError, match="1000000 pieces in f0, whose header is too small"):
        _open(_fifty_million_pieces(), tmp_path)


def test_many_tensors_that_share_a_huge_placement_in_files_that_are_not_there(tmp_path):
    inspected, verified, resharded = _outcomes(
        _fifty_million_pieces(size=1 << 40, header_size=1 << 26), tmp_path
    )
    assert inspected == "ok"
    assert verified.startswith("DamagedError: 50 files")
    assert resharded.startswith("DamagedError") and "it is missing" in resharded


def test_resharding_a_mesh_too_large_to_plan(tmp_path):
    draft = Draft(mesh=mesh(dp=1 << 20))
    for size in range(1, 100):
        draft.tensor(str(size), "U8", [size])
    inspected, verified, resharded = _outcomes(draft, tmp_path)
    assert inspected == verified == "ok"
    assert resharded.startswith("UsageError: 99 kinds of tensor on 1048576 ranks")
    sf.reshard(tmp_path / "source", tmp_path / "smaller", dp=2)
    assert sf.open(tmp_path / "smaller").read("9").tolist() == draft.arrays["9"].tolist()


def test_a_long_name_on_many_places(tmp_path):
    record = {"per_rank": {"mesh": mesh(rank=300_000), "items": [[0, 0]] * 300_000}}
    for outcome in _outcomes(one_tensor(values={"n" * 4096: record}), tmp_path):
        assert outcome.startswith("DamagedError") and "counted once for each place" in outcome


def test_a_tensor_that_its_file_cannot_hold_is_not_allocated(tmp_path):
    draft, shape = one_tensor(), [1 << 25, 1 << 25]
    box = [[0, size] for size in shape]
    huge = {"unsharded_shape": shape, "local_shape": shape, "pairs": [{"local": box, "global": box}]}
    draft.manifest["layouts"], draft.manifest["placements"][0]["shape"] = [huge], shape
    with pytest.raises(sf.DamagedError, match="describe the piece 'w#0' differently"):
        _open(draft, tmp_path).read("w")


def test_too_many_pairs(tmp_path):
    draft = Draft(layouts=[{"unsharded_shape": [], "local_shape": [], "pairs": [0] * (2**18 + 1)}])
    with pytest.raises(sf.DamagedError, match="262145 slice pairs, and the limit"):
        _open(draft, tmp_path)


def test_too_many_pieces(tmp_path):
    with pytest.raises(sf.DamagedError, match="1048577 pieces, and the limit"):
        _open(Draft(placements=[{"shape": [], "pieces": [0] * (2**20 + 1)}]), tmp_path)


def test_too_large_a_table(tmp_path):
    draft = one_tensor().file_edited(
        edit_record=lambda record: record | {"size": 2**40, "table_size": 2**28 + 8}
    )
    with pytest.raises(sf.DamagedError, match="the size of a table"):
        _open(draft, tmp_path)


def test_too_large_an_attachment(tmp_path):
    size, draft = 2**30 + 1, Draft(block=1 << 26).attachment("a", b"")
    table = bytes(8 * 17)

    def grown(header):
        header = put("a#file", value={"dtype": "U8", "shape": [size], "data_offsets": [0, size]})(header)
        return put("__checksums__", "data_offsets", value=[size, size + len(table)])(header)

    draft.file_edited(edit_header=grown, edit_table=lambda _: table)
    draft.file_edited(edit_record=lambda record: record | {"size": record["size"] + size})
    checkpoint = _open(draft, tmp_path)
    with open(tmp_path / FILE, "r+b") as file:  # sparse, and all zeros like the table
        file.truncate(file.seek(0, 2) + size)
    with pytest.raises(sf.DamagedError, match="a row of at most 1073741824 bytes"):
        checkpoint.attachments["a"]


def test_boxes_that_interlock(tmp_path):
    boxes = [[[index, 16 - index]] * 10 + [[index, index + 1]] for index in range(8)]
    shape = [16] * 10 + [8]
    pairs = [{"local": box, "global": box} for box in boxes]
    draft = Draft(layouts=[{"unsharded_shape": shape, "local_shape": shape, "pairs": pairs}])
    with pytest.raises(sf.DamagedError, match="interlock too finely"):
        _open(draft, tmp_path)


def _counted_with_a_flag():
    progress = sf.TrainingMetadata()
    progress.last_train_step = True
    return progress


@pytest.mark.parametrize(
    "value",
    [
        nested(65),
        nested(64, b""),
        {(torch.zeros(1),)},
        collections.deque([torch.zeros([1] * 33)]),
        collections.deque(maxlen=2**60),
        *([np.zeros([1] * 33)] if np.__version__ >= "2" else []),  # numpy 1 has no such array
        np.zeros((0, 1 << 50), "S9"),
        torch.Size([2**60]),
        sf.PerGroup([(1, ["\ud800"])]),
        sf.PerGroup([(1, [0])]),
        _counted_with_a_flag(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_no_reader_would_take_is_not_saved(tmp_path, value):
    with pytest.raises(sf.UsageError, match="cannot be stored"):
        sf.save({"v": value}, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_deepest_value_fits_the_limit_on_json(tmp_path):
    value = 2**64
    for _ in range(limits.MAX_VALUE_DEPTH):
        value = sf.PerGroup([(value, [])])  # three levels of JSON each
    sf.save({"v": value}, tmp_path)
    assert sf.open(tmp_path).values["v"] == value


def test_a_manifest_that_no_reader_would_take_is_not_committed(tmp_path, monkeypatch):
    sf.save({"w": torch.ones(2)}, tmp_path)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(limits, "MAX_HINTED_PAIRS", 0)
    shard = sf.Shard(torch.zeros(2), sf.Mesh(tp=1).layout((2,), sf.Split("tp", 0)))
    with pytest.raises(sf.UsageError, match="would break a rule of the format"):
        sf.save({"w": shard}, tmp_path, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before
    assert sf.open(tmp_path).read("w").tolist() == [1, 1]


@pytest.mark.parametrize("options", [{"pad_to": 2**20 + 1}, {"chunks": [0] * 2**16 + [4]}])
def test_rules_that_no_reader_would_take_make_no_layout(options):
    with pytest.raises(sf.UsageError, match="multiplied over a tensor's rules"):
        sf.Mesh(tp=2).layout((4,), sf.Split("tp", 0, **options))


def test_metadata_must_be_a_mapping(tmp_path):
    with pytest.raises(sf.DamagedError, match="must be a mapping"):
        _open(Draft(metadata={"$tuple": []}), tmp_path)


def test_progress_holds_only_plain_mappings(tmp_path):
    stage = sf.DataStageMetadata("web", 1, 0, 8, collections.OrderedDict(a=1))
    progress = sf.TrainingMetadata(data_stages=[stage])
    sf.save({"progress": progress}, tmp_path / "saved")
    assert sf.open(tmp_path / "saved").values["progress"] == progress
    stored = vars(stage) | {"consumed_tokens_per_dataset_folder": {"$counter": []}}
    checkpoint = _open(Draft().value("v", {"$progress": {"data_stages": [stored]}}), tmp_path / "made")
    with pytest.raises(sf.DamagedError, match="plain mappings"):
        checkpoint.values["v"]
