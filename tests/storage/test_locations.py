import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest

from shardfmt.errors import UsageError
from shardfmt.storage import open_store


def test_file_uris_are_decoded(tmp_path):
    folder = tmp_path / "a b%é"
    assert "%20" in folder.as_uri()
    for uri in (folder.as_uri(), folder.as_uri().replace("file://", "FILE://localhost") + "/"):
        assert open_store(uri).url() == str(folder)


def test_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert open_store("~/run").url() == str(tmp_path / "home/run")
    assert open_store("12:00/run").url() == str(tmp_path / "12:00/run")


@pytest.mark.parametrize(
    ("location", "advice"),
    [
        ("", "not a path"),
        (None, "not a path"),
        ("a\0b", "not a path"),
        (Path("s3://bucket/run"), "as a string"),
        ("ftp://me:hunter2@host/run", "unknown kind"),
        ("s3://me:hunter2/more@bucket/run", "environment variables"),
        ("az://container/run?sv=1&sig=hunter2", "environment variables"),
        ("s3://bucket/run?X-Amz-Signature=hunter2", "environment variables"),
        ("s3://", "NAME/FOLDER"),
        ("gs:///run", "NAME/FOLDER"),
        ("s3://bucket/a/../b", "NAME/FOLDER"),
        ("s3://bucket/run\r\n", "control characters"),
        ("memory://", "NAME/FOLDER"),
        ("file://relative/run", "absolute path"),
        ("file:///a%00b", "absolute path"),
    ],
)
def test_bad_locations_are_refused_without_their_secrets(location, advice):
    with pytest.raises(UsageError, match=advice) as caught:
        open_store(location)
    assert "hunter2" not in str(caught.value)


def test_obstore_is_needed_only_for_buckets():
    script = """
import sys
from shardfmt.storage import open_store
open_store("."), open_store("memory://x")
assert "obstore" not in sys.modules
sys.modules["obstore"] = None
open_store("s3://bucket/run")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "UsageError: s3:// needs obstore: pip install obstore" in done.stderr


def test_memory_names_are_separate_places():
    open_store("memory://separate").write("file", [b"1"], 1)
    assert open_store("memory://separate-too").walk() == {}
    assert open_store("Memory://separate/").walk() == {"file": 1}
    open_store("memory://separate").delete_tree()


def test_a_forked_child_has_its_own_copy_of_memory():
    store = open_store("memory://forked")
    store.write("file", [b"parent"], 6)

    def child():
        assert store.read("file", 6) == b"parent"
        store.publish("file", [b"child"], 5, overwrite=True)
        assert store.read("file", 6) == b"child"

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, store.read("file", 6)) == (0, b"parent")
    store.delete_tree()
