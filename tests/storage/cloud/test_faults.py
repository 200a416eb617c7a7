"""The cloud store against a real S3 server, behind a proxy that misbehaves."""

import os
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardfmt.errors import CheckpointWarning, ExistsError, StorageError
from shardfmt.storage import Repeatable, open_store
from tests.buckets import ALWAYS, faulty_proxy
from tests.storage.test_contract import LARGE, MEMORY, content, put, through_one_buffer
from tools.s3_server import ACCESS_KEY, HOST, SECRET_KEY, S3Server

DATA = content(600_000)


def read_range(store):
    buffer = memoryview(bytearray(500_000))
    return bytes(buffer[: store.read_into("file", 1000, [buffer])])


CALLS = {
    "size": (lambda store: store.size("file"), len(DATA)),
    "read": (lambda store: store.read("file", len(DATA)), DATA),
    "read_into": (read_range, DATA[1000:501_000]),
    "list": (lambda store: store.list(), ({"file": len(DATA)}, [])),
    "walk": (lambda store: store.walk(), {"file": len(DATA)}),
    "write": (lambda store: put(store, "other") or store.size("other"), 1),
    "create": (lambda store: store.publish("new", [b"12"], 2, overwrite=False) or store.size("new"), 2),
    "delete": (lambda store: store.delete("other") or store.size("other"), None),
    "delete_tree": (lambda store: store.delete_tree() or store.walk(), {}),
}


def impatient(location, seconds=0.05):
    os.environ["SHARDFMT_RETRY_SECONDS"] = str(seconds)
    return open_store(location)


def upload(store, data, **options):
    store.publish(
        "file", through_one_buffer(data), len(data), **{"overwrite": False, "memory": MEMORY, **options}
    )


@pytest.mark.parametrize("effect", [503, 429, "cut", "lost"])
def test_every_call_outlasts_a_passing_fault(bucket, effect):
    with faulty_proxy() as proxy:
        store = open_store(bucket)
        put(store, "file", DATA)
        for name, (call, expected) in CALLS.items():
            proxy.faults.clear()
            fault = proxy.inject(effect, times=2)  # one more than obstore is told to bear
            assert call(store) == expected, name
            assert fault.hits == 2 or effect == "cut"  # an answer with no body comes through a cut


@pytest.mark.parametrize(("effect", "said"), [(503, "503"), (403, "credentials"), ("lost", "HTTP error")])
def test_a_lasting_fault_is_never_taken_for_absence(bucket, effect, said):
    with faulty_proxy() as proxy:
        store = impatient(bucket, 0)
        proxy.inject(effect, times=ALWAYS)
        for call, _ in CALLS.values():
            with pytest.raises(StorageError, match=f"cannot .* {bucket}.*{said}"):
                call(store)


def test_a_refusal_is_not_retried(bucket):
    with faulty_proxy() as proxy:
        proxy.inject(403, times=ALWAYS)
        with pytest.raises(StorageError):
            open_store(bucket).list()
        assert len(proxy.requests) == 1


@pytest.mark.parametrize("dropped", [set(), {"etag"}, {"content-length"}], ids=str)
def test_an_answer_that_is_always_cut_is_not_a_short_file(bucket, dropped):
    with faulty_proxy() as proxy:
        store = impatient(bucket)
        put(store, "file", DATA)
        proxy.dropped_headers = dropped
        proxy.inject("cut", "GET", times=ALWAYS)
        for name in ("read", "read_into", "list", "walk"):
            with pytest.raises(StorageError):
                CALLS[name][0](store)


@pytest.mark.usefixtures("bucket")
def test_a_missing_bucket_is_a_failure():
    store = open_store("s3://no-such-bucket/run")
    for call, _ in CALLS.values():
        with pytest.raises(StorageError, match=r"NoSuchBucket|AccessDenied"):
            call(store)


def test_a_server_that_is_down_is_a_failure(bucket):
    with socket.socket() as silent:
        silent.bind((HOST, 0))
        os.environ.update(S3Server(silent.getsockname()[1]).environment)
        with pytest.raises(StorageError, match=HOST):
            impatient(bucket).size("file")


def test_listings_of_several_pages_are_whole_or_fail(bucket):
    names = {f"{number:04}": 1 for number in range(1010)}
    direct = open_store(bucket)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: put(direct, name), [*names, "z/last"]))
    with faulty_proxy() as proxy:
        store = open_store(bucket)
        for call, expected in ((store.list, (names, ["z"])), (store.walk, {**names, "z/last": 1})):
            fault = proxy.inject("cut", "continuation-token")
            assert call() == expected
            assert fault.hits == 1
        proxy.inject(503, "continuation-token", times=ALWAYS)
        for call in (impatient(bucket).list, impatient(bucket).walk):
            with pytest.raises(StorageError):
                call()
        proxy.faults.clear()
        store.delete_tree()
        assert len(proxy.seen("POST", "delete")) == 2
    assert direct.walk() == {}


def test_each_call_is_one_request(bucket):
    with faulty_proxy() as proxy:
        store = open_store(bucket)
        put(store, "a/b/file", DATA)
        folder = store.child("a/b")
        for call in (CALLS[name][0] for name in ("size", "read", "read_into", "list")):
            call(folder)
        store.walk()
        store.size("absent")
        assert [line.split()[0] for line in proxy.requests] == ["PUT", "HEAD", *["GET"] * 4, "HEAD"]


@pytest.mark.parametrize("effect", ["503", "lost"])
def test_a_retried_create_knows_its_own_first_try(bucket, effect):
    with faulty_proxy() as proxy:
        store = open_store(bucket)
        proxy.inject(effect, "PUT")
        upload(store, b"ours")
        assert proxy.faults[0].hits == 1
        assert store.read("file", 4) == b"ours"


@pytest.mark.parametrize("chunks", [list, iter])
def test_a_create_that_fits_in_memory_is_conditional(bucket, chunks):
    data, rival = content(LARGE), open_store(bucket)
    with faulty_proxy() as proxy:
        proxy.inject(lambda: put(rival, "file", data[:5]), "PUT")
        with pytest.raises(ExistsError):
            memory = 1 << 20 if chunks is list else 2 * LARGE
            open_store(bucket).publish("file", chunks([data]), LARGE, overwrite=False, memory=memory)
    assert rival.size("file") == 5


def test_a_conflict_with_a_write_that_failed_is_retried(bucket):
    with faulty_proxy() as proxy:
        proxy.inject(409, "PUT")
        upload(open_store(bucket), b"ours")
    assert open_store(bucket).read("file", 4) == b"ours"


def test_a_server_without_conditions_needs_them_turned_off(bucket):
    with faulty_proxy() as proxy:
        proxy.inject(501, "PUT", times=ALWAYS)
        with pytest.raises(StorageError, match="AWS_CONDITIONAL_PUT=disabled"):
            upload(open_store(bucket), b"first")
    os.environ["AWS_CONDITIONAL_PUT"] = "disabled"
    upload(open_store(bucket), b"first")
    with pytest.raises(ExistsError):
        upload(open_store(bucket), b"second")


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (503, ["POST", "uploads"]),
        ("cut", ["POST", "uploads"]),
        (503, ["partNumber=2"]),
        ("lost", ["partNumber=2"]),
        ("cut", ["POST", "uploadId"]),
        ("lost", ["POST", "uploadId"]),
    ],
    ids=str,
)
def test_an_upload_in_parts_outlasts_a_fault_at_each_stage(bucket, effect, words):
    data = content(LARGE)
    with faulty_proxy() as proxy:
        fault = proxy.inject(effect, *words, times=2)
        upload(open_store(bucket), data)
        assert fault.hits
        assert proxy.seen("partNumber=3")
    assert open_store(bucket).read("file", LARGE) == data


@pytest.mark.parametrize("part", [1, 3])
def test_a_part_that_always_fails_aborts_the_upload(bucket, part):
    with faulty_proxy() as proxy:
        proxy.inject(503, f"partNumber={part}", times=ALWAYS)
        with pytest.raises(StorageError, match="503"):
            upload(impatient(bucket), content(LARGE))
        assert proxy.seen("DELETE", "uploadId")
    assert open_store(bucket).walk() == {}


def test_a_failed_upload_does_not_pass_off_an_older_file_as_its_own(bucket):
    data = content(LARGE)
    upload(open_store(bucket), data)
    with faulty_proxy() as proxy:
        proxy.inject(403, "POST", "uploadId")
        with pytest.raises(StorageError, match="403"):
            upload(open_store(bucket), data[::-1], overwrite=True)


@pytest.mark.parametrize(
    "failure", [FileNotFoundError("of the producer"), StorageError("HTTP error")], ids=repr
)
def test_a_failed_producer_aborts_the_upload(bucket, failure):
    def chunks():
        yield content(LARGE)
        raise failure

    with faulty_proxy() as proxy:
        with pytest.raises(type(failure)) as caught:
            open_store(bucket).write("file", chunks(), 2 * LARGE)
        assert caught.value is failure
        assert len(proxy.seen("DELETE", "uploadId")) == 1
    assert open_store(bucket).walk() == {}


def test_parts_travel_together_and_hold_the_producer_back(bucket):
    together, produced, ahead = threading.Barrier(2), [], []

    def stall():
        together.wait(30)  # breaks unless two parts are under way at once
        ahead.append(len(produced))
        together.wait(30)

    def chunks():
        for _ in range(24):
            produced.append(None)
            yield bytes(1 << 20)

    with faulty_proxy() as proxy:
        proxy.inject(stall, "partNumber", times=2)
        open_store(bucket).write("file", chunks(), 24 << 20, memory=11 << 20)
    assert len(ahead) == 2
    assert max(ahead) <= 11


def test_a_budget_below_one_part_is_reported(bucket):
    with pytest.warns(CheckpointWarning, match="allow more memory"):
        upload(open_store(bucket), content(LARGE), memory=1 << 20)
    assert open_store(bucket).size("file") == LARGE


def test_secrets_reach_neither_message_nor_traceback(bucket):
    token = os.environ["AWS_SESSION_TOKEN"] = "dummy-session-token"
    echo = f"<Error><Code>SignatureDoesNotMatch</Code><Message>{ACCESS_KEY} {token}</Message></Error>"
    with faulty_proxy() as proxy:
        proxy.inject(403, times=ALWAYS, body=echo.encode())
        store = open_store(bucket)
        for call in (*(call for call, _ in CALLS.values()), lambda store: put(store, "big", content(LARGE))):
            with pytest.raises(StorageError) as caught:
                call(store)
            text = "".join(traceback.format_exception(caught.value)) + repr(store)
            assert not any(secret in text for secret in (ACCESS_KEY, SECRET_KEY, token))
        assert "SignatureDoesNotMatch" in str(caught.value)


def test_a_part_that_gets_no_answer_is_sent_again_by_itself(bucket):
    os.environ["AWS_TIMEOUT"] = "3s"
    data, sent_again = content(LARGE), threading.Event()
    with faulty_proxy() as proxy:
        proxy.inject(sent_again.wait, "partNumber=2")
        proxy.inject(sent_again.set, "partNumber=2")
        upload(open_store(bucket), data)  # its chunks come only once, so the upload cannot begin anew
        assert sent_again.is_set() and not proxy.seen("DELETE", "uploadId")
    assert open_store(bucket).read("file", LARGE) == data


STALLED = b"<Error><Code>RequestTimeout</Code></Error>"


@pytest.mark.parametrize("part", [1, 2, 3])
def test_a_part_that_s3_says_has_stalled_is_sent_again(bucket, part):
    versions = [content(LARGE), content(LARGE)[::-1]]
    with faulty_proxy() as proxy:
        fault = proxy.inject(400, f"partNumber={part}", body=STALLED)
        chunks = Repeatable(lambda: through_one_buffer(versions.pop()))
        open_store(bucket).write("file", chunks, LARGE, MEMORY)
        assert fault.hits == len(proxy.seen("DELETE", "uploadId")) == 1
    assert open_store(bucket).read("file", LARGE) == content(LARGE)


def test_a_part_that_always_stalls_ends_the_upload(bucket):
    with faulty_proxy() as proxy:
        proxy.inject(400, "partNumber=3", times=ALWAYS, body=STALLED)
        with pytest.raises(StorageError, match="RequestTimeout"):
            impatient(bucket, 0.3).write("file", [content(LARGE)], LARGE, MEMORY)
        assert len(proxy.seen("DELETE", "uploadId")) == len(proxy.seen("POST", "uploads"))
    assert open_store(bucket).walk() == {}


def test_chunks_that_come_only_once_are_never_uploaded_in_part(bucket):
    with faulty_proxy() as proxy:
        proxy.inject(400, "partNumber=3", body=STALLED)
        with pytest.raises(StorageError, match="RequestTimeout"):
            upload(open_store(bucket), content(LARGE))
    assert open_store(bucket).walk() == {}
