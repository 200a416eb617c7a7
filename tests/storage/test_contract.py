"""What every store promises."""

import pickle
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardfmt.errors import DamagedError, ExistsError, NotFoundError
from shardfmt.storage import open_store
from tests.ranks import outcome

SMALL, LARGE = 1000, (11 << 20) + 17  # one request, and three parts
MEMORY = 11 << 20
NAMES = ["a b", "100%", "a%20b", "a%2Fb", "größe-日本語", "a+b=c&d", "q?x#y", "[a]{b}~*", "<'\">"]


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


def through_one_buffer(data, step=300_001):
    """Chunks that are spoiled as soon as the next is asked for."""
    buffer = bytearray(step)
    for start in range(0, len(data), step):
        part = data[start : start + step]
        buffer[: len(part)] = part
        yield memoryview(buffer)[: len(part)]
        buffer[:] = bytes(step)
        yield b""


def put(store, path, data=b"x"):
    store.write(path, [data], len(data))


class Contract:
    def test_absent_things(self, store):
        assert store.size("nothing") is None
        assert store.list() == store.list("no/folder") == ({}, [])
        assert store.walk() == {}
        for buffers in ([], [memoryview(bytearray(4))]):
            with pytest.raises(NotFoundError, match="nothing"):
                store.read_into("nothing", 0, buffers)
        with pytest.raises(NotFoundError, match="nothing"):
            store.read("nothing", 10)
        store.delete("nothing")
        store.delete_tree("nothing")

    @pytest.mark.parametrize("size", [0, SMALL, 5 << 20, LARGE])
    def test_a_chunk_is_used_before_the_next_is_asked_for(self, store, size):
        data = content(size)
        store.write("a/b/written", through_one_buffer(data), size, MEMORY)
        store.publish("a/b/new", through_one_buffer(data), size, overwrite=False, memory=MEMORY)
        assert store.walk() == {"a/b/new": size, "a/b/written": size}
        for name in ("a/b/written", "a/b/new"):
            assert store.size(name) == size
            assert store.read(name, size) == data

    @pytest.mark.parametrize(("told", "size"), [(0, LARGE), (LARGE, SMALL), (SMALL, 0)])
    def test_the_size_is_only_an_estimate(self, store, told, size):
        data = content(size)
        store.publish("file", through_one_buffer(data), told, overwrite=False, memory=MEMORY)
        assert store.read("file", size) == data

    def test_ranges_equal_slices(self, store):
        data, draw = content(700_000), random.Random(1)
        put(store, "file", data)
        for offset in [0, 1, 299_999, len(data) - 1, len(data), len(data) + 5]:
            for count in (0, 1, 4, 1500):
                sizes = [draw.choice([0, 1, 7, 600_000 // count]) for _ in range(count)]
                buffers = [memoryview(bytearray(b"\xaa" * size)) for size in sizes]
                expected = data[offset : offset + sum(sizes)]
                assert store.read_into("file", offset, buffers) == len(expected)
                assert b"".join(buffers) == expected.ljust(sum(sizes), b"\xaa")

    def test_an_empty_file_gives_no_bytes(self, store):
        put(store, "empty", b"")
        assert store.read_into("empty", 0, [memoryview(bytearray(8))]) == 0

    def test_a_file_over_the_limit_is_refused(self, store):
        put(store, "file", b"12345")
        with pytest.raises(DamagedError, match="has 5 bytes"):
            store.read("file", 4)

    def test_a_folder_is_not_a_file_nor_a_file_a_folder(self, store):
        put(store, "folder/file")
        assert store.size("folder") is None
        assert store.size("folder/file/below") is None
        assert store.list("folder/file") == ({}, [])
        with pytest.raises(NotFoundError):
            store.read("folder", 10)

    def test_listings_stop_at_folder_boundaries(self, store):
        for name in ["top", "step-1/a", "step-1/deep/er/b", "step-10/c", "step-1.txt"]:
            put(store, name, name.encode())
        assert store.list() == ({"step-1.txt": 10, "top": 3}, ["step-1", "step-10"])
        assert store.list("step-1") == store.child("step-1").list() == ({"a": 8}, ["deep"])
        assert store.walk("step-1") == {"a": 8, "deep/er/b": 16}
        store.delete_tree("step-1")
        store.delete("top")
        assert store.walk() == {"step-1.txt": 10, "step-10/c": 9}
        store.delete_tree()
        assert store.walk() == {}

    def test_odd_names_are_kept_as_they_are(self, store):
        for name in NAMES:
            put(store, f"{name}/{name}", name.encode())
        assert store.list().folders == sorted(NAMES)
        for name in NAMES:
            assert store.list(name).files == {name: len(name.encode())}
            assert open_store(store.url(name)).read(name, 100) == name.encode()
            store.delete_tree(name)
        assert store.walk() == {}

    def test_names_of_a_place_agree(self, store):
        put(store, "a/b/file", b"123")
        parent, name = open_store(store.url("a/b/file")).split()
        assert (parent.url(), name, parent.size(name)) == (store.child("a").child("b").url(), "file", 3)
        assert open_store(store.url() + "//a/").resolved() == store.child("a").resolved()
        assert pickle.loads(pickle.dumps(parent)).read("file", 3) == b"123"

    @pytest.mark.parametrize("size", [SMALL, LARGE])
    def test_publish_replaces_only_when_asked(self, store, size):
        old, new = content(size, 1), content(size + 1, 2)
        store.publish("file", iter([old]), size, overwrite=False, memory=MEMORY)
        for data in (new, old):  # equal bytes do not make it this caller's file
            with pytest.raises(ExistsError, match="file already exists"):
                store.publish("file", iter([data]), size, overwrite=False, memory=MEMORY)
        assert store.read("file", size) == old
        store.publish("file", iter([new]), size, overwrite=True, memory=MEMORY)
        assert store.read("file", size + 1) == new
        assert store.walk() == {"file": size + 1}

    @pytest.mark.parametrize("size", [SMALL, LARGE])
    def test_a_file_that_appears_during_a_publish_survives(self, store, size):
        def chunks():
            yield content(size)
            put(store, "file", b"rival")

        with pytest.raises(ExistsError):
            store.publish("file", chunks(), size, overwrite=False, memory=MEMORY)
        assert store.walk() == {"file": 5}

    def test_one_of_many_publishers_wins(self, store):
        ready = threading.Barrier(6)

        def chunks(number):
            yield bytes([number])
            ready.wait(30)

        def publish(number):
            return outcome(store.publish, "file", chunks(number), 1, overwrite=False)

        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(publish, range(6)))
        assert sum(isinstance(result, ExistsError) for result in results) == 5
        assert store.read("file", 1) == bytes([results.index(None)])

    @pytest.mark.parametrize("size", [SMALL, LARGE])
    @pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
    def test_a_failed_producer_changes_nothing(self, store, size, kind):
        failure = kind("of the producer")

        def chunks():
            yield content(size)
            assert store.size("new") is None
            assert store.read("old", 3) == b"old"
            raise failure

        put(store, "old", b"old")
        for name, overwrite in (("old", True), ("new", False)):
            with pytest.raises(kind) as caught:
                store.publish(name, chunks(), 2 * size, overwrite=overwrite, memory=MEMORY)
            assert caught.value is failure
        assert store.walk() == {"old": 3}

    def test_threads_share_a_store(self, store):
        def work(number):
            put(store, f"{number % 3}/{number}", content(5000, number))
            assert f"{number % 3}/{number}" in store.walk()
            return store.read(f"{number % 3}/{number}", 5000)

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(24))) == [content(5000, number) for number in range(24)]


class TestLocal(Contract):
    @pytest.fixture
    def store(self, tmp_path):
        return open_store(tmp_path / "not" / "made")


class TestMemory(Contract):
    @pytest.fixture
    def store(self):
        store = open_store(f"memory://{uuid.uuid4().hex}/folder")
        yield store
        store.delete_tree()


class TestS3(Contract):
    @pytest.fixture
    def store(self, bucket):
        return open_store(bucket)
