import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardfmt as sf
from shardfmt.storage.local import LocalStore
from tests.engine.read.test_coded import as_delta, trained, with_every_method
from tests.interop.hf_models import contents, write_hf
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WEIGHT = random_tensor((700, 500))


@pytest.fixture
def sources(tmp_path):
    """A folder with a checkpoint of each kind."""
    root = tmp_path / "sources"
    state = {"model": {"w": WEIGHT}, "optimizer": {"m": WEIGHT.clone()}}
    sf.save({**state, "own": sf.PerRank(3)}, root / "shardfmt", attachments={"a.txt": b"text"})
    dcp.save(state, checkpoint_id=root / "dcp")
    torch.save(state, root / "file.pt")
    write_hf(root / "hf", files=2)
    (root / "hf/notes and plots").mkdir()
    (root / "hf/notes and plots/é.txt").write_bytes(b"")
    return root


def data_files(folder):
    return {file.name: file.read_bytes() for file in folder.glob("data-*/*")}


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def copy_there_and_back(sources, there, back):
    for kind in ("shardfmt", "dcp", "hf", "file.pt"):
        sf.copy(sources / kind, f"{there}/{kind}", max_memory="1MiB")
        sf.copy(f"{there}/{kind}", back / kind)
    assert data_files(back / "shardfmt") == data_files(sources / "shardfmt") != {}
    assert sf.diff(back / "shardfmt", sources / "shardfmt").equal
    assert_same(sf.open(back / "shardfmt").read("model/w"), WEIGHT)
    assert contents(back / "dcp") == contents(sources / "dcp")
    assert contents(back / "hf") == contents(sources / "hf")
    assert (back / "file.pt").read_bytes() == (sources / "file.pt").read_bytes()


def test_every_format_arrives_byte_for_byte(sources, tmp_path):
    copy_there_and_back(sources, f"memory://{tmp_path.name}", tmp_path / "back")


def test_through_a_bucket(sources, tmp_path, bucket):
    copy_there_and_back(sources, bucket, tmp_path / "back")


@pytest.mark.parametrize(("kind", "pattern"), [("shardfmt", "data-*/*model*"), ("dcp", "*.distcp")])
def test_a_damaged_source_is_named_and_not_copied(sources, tmp_path, kind, pattern):
    (file,) = (sources / kind).glob(pattern)
    file.write_bytes(file.read_bytes().replace(WEIGHT[300].numpy().tobytes(), bytes(2000), 1))
    with pytest.raises(sf.DamagedError, match=str(file)):
        sf.copy(sources / kind, tmp_path / "copy")
    assert not contents(tmp_path / "copy")


@pytest.mark.parametrize(
    ("kind", "options"), [("shardfmt", {}), ("shardfmt", {"only": "model"}), ("hf", {}), ("file.pt", {})]
)
def test_a_store_that_changes_a_byte_is_found_out(sources, tmp_path, monkeypatch, kind, options):
    def faulty(method):
        def write(store, path, *args, **kwargs):
            method(store, path, *args, **kwargs)
            if "model" in path or path == "copy":
                flip_a_byte(tmp_path / store.url(path))

        return write

    monkeypatch.setattr(LocalStore, "write", faulty(LocalStore.write))
    monkeypatch.setattr(LocalStore, "publish", faulty(LocalStore.publish))
    with pytest.raises(sf.StorageError, match="did not read back"):
        sf.copy(sources / kind, tmp_path / "out/copy", **options)
    assert not contents(tmp_path / "out")


def test_an_old_copy_is_replaced_only_on_request_and_only_by_a_sound_one(sources, tmp_path):
    source, copy = sources / "shardfmt", tmp_path / "copy"
    sf.copy(source, copy)
    with pytest.raises(sf.ExistsError):
        sf.copy(source, copy)
    sf.copy(source, copy, overwrite=True)
    flip_a_byte(next(source.glob("data-*/*model*")))
    with pytest.raises(sf.DamagedError):
        sf.copy(source, copy, overwrite=True)
    assert len(list(copy.glob("data-*"))) == 1
    assert_same(sf.open(copy).read("model/w"), WEIGHT)


def test_a_run_folder_stands_for_its_latest_step(tmp_path):
    with sf.CheckpointManager(tmp_path / "run") as manager:
        for step in (1, 2):
            manager.save(step, {"w": torch.full((1,), step)})
    sf.copy(tmp_path / "run", tmp_path / "copy")
    assert sf.open(tmp_path / "copy").read("w").item() == 2


def _copy_together(rank, sources, output):
    for kind in ("shardfmt", "hf"):
        sf.copy(sources / kind, output / kind, group=dist.group.WORLD)
    sf.copy(sources / "shardfmt", output / "some", exclude="own", group=dist.group.WORLD)


def test_ranks_share_the_work(sources, tmp_path):
    run_ranks(2, _copy_together, sources, tmp_path / "two")
    assert data_files(tmp_path / "two/shardfmt") == data_files(sources / "shardfmt")
    assert contents(tmp_path / "two/hf") == contents(sources / "hf")
    assert sf.diff(sources / "shardfmt", tmp_path / "two/some").only_in_first == ["own"]


def endings(folder):
    return {file.suffix for file in folder.glob("data-*/*")}


def test_compression_stays_unless_it_is_asked_to_change(tmp_path):
    sf.save(
        {"model": {"w": trained(0)}, "own": sf.PerRank(3)}, tmp_path / "whole", attachments={"a": b"text"}
    )
    (tmp_path / "plan").write_text('"w" = { dim = 1, pad_to = 7 }')
    sf.reshard(tmp_path / "whole", tmp_path / "plain", tp=3, plan=tmp_path / "plan")
    small = sf.copy(tmp_path / "plain", tmp_path / "small", compress=True, max_memory="1MiB")
    assert endings(tmp_path / "small") == {".coded"} and small.bytes_written < 0.8 * trained(0).nbytes
    sf.copy(tmp_path / "small", tmp_path / "same")
    assert data_files(tmp_path / "same") == data_files(tmp_path / "small")
    sf.copy(tmp_path / "small", tmp_path / "some", only="model")
    assert endings(tmp_path / "some") == {".coded"}
    sf.copy(tmp_path / "small", tmp_path / "back", compress=False)
    assert data_files(tmp_path / "back") == data_files(tmp_path / "plain")
    assert sf.inspect(tmp_path / "back")["version"] == "1.0"
    assert sf.diff(tmp_path / "small", tmp_path / "whole").equal

    sf.average([tmp_path / "small", tmp_path / "plain"], tmp_path / "mean", compress=True)
    assert endings(tmp_path / "mean") == {".coded"}
    assert_same(sf.open(tmp_path / "mean").read("model/w"), trained(0))


@pytest.mark.parametrize(
    ("compress_base", "compress"), [(False, None), (True, None), (False, True), (True, False)]
)
def test_a_step_of_deltas_stands_alone_once_it_is_copied(tmp_path, compress_base, compress):
    whole = with_every_method()
    sf.copy(as_delta(tmp_path / "run", whole, compress_base), tmp_path / "alone", compress=compress)
    shutil.rmtree(tmp_path / "run")
    assert_same(sf.open(tmp_path / "alone").read("w"), whole)
    is_coded = compress_base if compress is None else compress
    assert [file.suffix for file in (tmp_path / "alone").glob("data-*/*")] == [
        ".coded" if is_coded else ".safetensors"
    ]


def test_other_formats_are_not_compressed(sources, tmp_path):
    with pytest.raises(sf.UsageError, match="cannot be compressed"):
        sf.copy(sources / "hf", tmp_path / "out", compress=True)
    for format in ("dcp", "nanotron"):
        with pytest.raises(sf.UsageError, match="can be compressed"):
            sf.reshard(sources / "hf", tmp_path / "out", format=format, compress=True)
    assert not (tmp_path / "out").exists()


def test_the_weights_are_rescued_when_the_optimizers_file_is_gone(sources, tmp_path):
    next((sources / "shardfmt").glob("data-*/*optimizer*")).unlink()
    with pytest.raises(sf.DamagedError, match="missing"):
        sf.copy(sources / "shardfmt", tmp_path / "copy")
    sf.copy(sources / "shardfmt", tmp_path / "copy", exclude="optimizer")
    assert_same(sf.open(tmp_path / "copy").read("model/w"), WEIGHT)
