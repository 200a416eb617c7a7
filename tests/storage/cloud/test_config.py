"""How a cloud store is configured, and how it lives with forks, pickles and the end of the process."""

import base64
import json
import multiprocessing
import os
import pickle
import shutil
import ssl
import subprocess
import sys
import threading
from datetime import timedelta
from unittest import mock
from urllib.parse import unquote

import pytest

from shardfmt.errors import StorageError, UsageError
from shardfmt.storage import open_store
from tests.buckets import ALWAYS, faulty_proxy
from tests.ranks import outcome
from tests.storage.test_contract import LARGE, content, put
from tools.s3_server import ACCESS_KEY, HOST, SECRET_KEY

obstore = pytest.importorskip("obstore")

MIB = 1 << 20


def client_for(s3, prefix, **options):
    return obstore.store.S3Store(
        s3.bucket,
        prefix=prefix,
        endpoint=s3.endpoint,
        access_key_id=ACCESS_KEY,
        secret_access_key=SECRET_KEY,
        region="us-east-1",
        **(options or {"client_options": {"allow_http": True}}),
    )


def key_of(uri):
    return uri.split("/", 3)[3]


def in_child(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(outcome(function)))
    process.start()
    try:
        assert ours.poll(30), "the child hangs"
        return ours.recv()
    finally:
        process.kill()
        process.join()


def test_a_ready_client_is_a_location(s3, bucket):
    os.environ["AWS_SECRET_ACCESS_KEY"] = "not-the-one-to-use"
    client = client_for(s3, f"{key_of(bucket)}/a b%20é")
    store = pickle.loads(pickle.dumps(open_store(client)))
    assert store.url() == f"{bucket}/a b%20é"
    put(store, "small", b"123")
    put(store, "large", content(LARGE))
    assert client.get("small").bytes() == b"123"
    assert client.get("large").bytes() == content(LARGE)
    parent, name = store.split()
    assert (parent.list().folders, name) == (["a b%20é"], "a b%20é")


@pytest.mark.usefixtures("bucket")
def test_clients_that_cannot_serve_are_refused(s3, tmp_path):
    with pytest.raises(UsageError, match="client_options"):
        open_store(client_for(s3, "run", allow_http=True))
    with pytest.raises(UsageError, match="LocalStore cannot hold"):
        open_store(obstore.store.LocalStore(tmp_path))


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_clouds_are_set_up_from_their_variables(scheme):
    """Only that: the proxy refuses every request, and no server of either kind stands behind it."""
    with faulty_proxy() as proxy:
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
        os.environ.update(
            GOOGLE_BASE_URL=endpoint,
            GOOGLE_SERVICE_ACCOUNT_KEY=json.dumps(
                {**account, "gcs_base_url": endpoint, "disable_oauth": True}
            ),
            AZURE_STORAGE_ENDPOINT=endpoint,
            AZURE_STORAGE_ACCOUNT_NAME="dummy",
            AZURE_STORAGE_ACCOUNT_KEY=base64.b64encode(b"dummy").decode(),
        )
        kind = obstore.store.GCSStore if scheme == "gs" else obstore.store.AzureStore
        proxy.inject(403, times=ALWAYS)
        for location in (
            f"{scheme}://box/run",
            kind("box", prefix="run", client_options={"allow_http": True}),
        ):
            with pytest.raises(StorageError, match=f"cannot read {scheme}://box/run/file: .*403"):
                pickle.loads(pickle.dumps(open_store(location))).read("file", 1)
        assert [unquote(line) for line in proxy.requests] == ["GET /box/run/file"] * 2


def test_a_pickle_holds_no_credentials(bucket):
    pickled = pickle.dumps(open_store(bucket))
    assert SECRET_KEY.encode() not in pickled
    assert pickle.loads(pickled).url() == bucket


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("SHARDFMT_RETRY_SECONDS", "soon", "SHARDFMT_RETRY_SECONDS"),
        ("SHARDFMT_RETRY_SECONDS", "-1", "SHARDFMT_RETRY_SECONDS"),
        ("AWS_ENDPOINT_URL_S3", "127.0.0.1", "must begin with http"),
        ("AWS_UNSIGNED_PAYLOAD", "perhaps", r"AWS_\* variables"),
    ],
)
def test_bad_settings_are_refused(bucket, name, value, said):
    os.environ[name] = value
    with pytest.raises(UsageError, match=said):
        open_store(bucket)


def test_plain_http_can_be_forbidden(bucket):
    os.environ["AWS_ALLOW_HTTP"] = "false"
    with faulty_proxy() as proxy, pytest.raises(StorageError):
        open_store(bucket).list()
    assert proxy.requests == []


def test_a_request_that_stalls_is_made_again(bucket):
    os.environ["AWS_TIMEOUT"] = "500ms"
    with faulty_proxy() as proxy:
        proxy.inject(threading.Event().wait)
        assert open_store(bucket).list() == ({}, [])
        assert len(proxy.requests) > 1


def use_profile(s3, folder):
    (folder / "config").write_text(
        f"[profile lab]\nregion = us-east-1\nendpoint_url = {s3.endpoint}\n"
        f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        del os.environ[name]
    os.environ.update(
        AWS_PROFILE="lab",
        AWS_CONFIG_FILE=str(folder / "config"),
        AWS_SHARED_CREDENTIALS_FILE=str(folder / "none"),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_METADATA_ENDPOINT=s3.endpoint,
    )


def test_a_profile_gives_credentials(s3, bucket, tmp_path):
    pytest.importorskip("boto3")
    use_profile(s3, tmp_path)
    store = pickle.loads(pickle.dumps(open_store(bucket)))
    put(store, "file", content(LARGE))
    assert store.walk() == {"file": LARGE}
    os.environ["AWS_PROFILE"] = "unknown"
    with pytest.raises(UsageError, match="unknown"):
        open_store(bucket)


@pytest.mark.usefixtures("bucket")
def test_a_profile_gives_its_endpoint(s3, tmp_path):
    pytest.importorskip("boto3")
    from shardfmt.storage.cloud.config import _SERVICES, _options

    use_profile(s3, tmp_path)
    del os.environ["AWS_ENDPOINT_URL"], os.environ["AWS_ENDPOINT_URL_S3"]
    config = _options(_SERVICES["s3"])["config"]  # no client is made: a wrong one would leave loopback
    assert (config["endpoint"], config["allow_http"]) == (s3.endpoint, "true")


def test_a_profile_without_boto3_is_refused(s3, bucket, tmp_path):
    use_profile(s3, tmp_path)
    sys.modules["boto3"] = None
    with pytest.raises(UsageError, match="pip install boto3"):
        open_store(bucket)


def test_a_child_forked_before_the_first_request_works(bucket):
    store = open_store(bucket)
    assert in_child(lambda: put(store, "file")) is None
    assert store.walk() == {"file": 1}


@pytest.mark.parametrize("user", ["shardfmt", "the caller"])
def test_a_child_forked_after_a_request_is_told_so(s3, bucket, user):
    store = open_store(bucket)
    if user == "shardfmt":
        store.list()
    else:
        client_for(s3, key_of(bucket)).list_with_delimiter()
    for call in (store.list, lambda: put(open_store(bucket), "file")):
        error = in_child(call)
        assert isinstance(error, StorageError)
        assert "'spawn'" in str(error)
    assert store.walk() == {}


@pytest.mark.parametrize("moment", ["threading.Thread(target=late).start()", "atexit.register(work)"])
def test_the_first_use_may_come_while_the_interpreter_exits(bucket, moment):
    script = f"""
import atexit, threading
from shardfmt.storage import open_store

def work():
    store = open_store({bucket!r})
    store.write("data", (bytes(1 << 20) for _ in range(12)), 12 << 20)
    store.publish("done", [store.read("data", 12 << 20)[:3]], 3, overwrite=False)

def late():
    threading.main_thread().join()
    work()

{moment}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert open_store(bucket).walk() == {"data": 12 * MIB, "done": 3}


@pytest.mark.parametrize("size", [6 * MIB, 48_000 * MIB, 50_001 * MIB, 5 << 40])
@pytest.mark.parametrize("memory", [MIB, 32 * MIB, 1 << 30, 1 << 40])
def test_parts_keep_to_the_limits_of_s3_and_to_the_budget(size, memory):
    from shardfmt.storage.cloud.upload import plan_parts

    part, in_flight = plan_parts(size, memory)
    assert 5 * MIB <= part <= 5 << 30
    assert 10_000 * part >= size * 1.1
    assert in_flight == 1 or part * in_flight < memory


def test_the_markers_of_folders_are_not_files():
    from shardfmt.storage.cloud.store import _files

    sizes = {"run": 0, "run/step": 0, "run/step/empty": 0, "run/step/data": 5}  # obstore drops a final slash
    objects = [{"path": path, "size": size} for path, size in sizes.items()]
    assert _files("run", objects) == {"step/data": 5, "step/empty": 0}


def test_signed_urls_and_passwords_are_cut_from_reasons(monkeypatch):
    from shardfmt.storage.cloud.faults import explain

    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "hunter2-key")
    text = "GET http://me:hunter2@host/a?sig=hunter2 with hunter2-key, hunter2-own\n\nDebug source:\nhunter2"
    assert explain(OSError(text), ["hunter2-own"]) == "GET http://host/a with ***, ***"


def test_credentials_are_looked_up_once_and_again_when_their_file_changes(s3, bucket, tmp_path):
    boto3 = pytest.importorskip("boto3")
    use_profile(s3, tmp_path)
    with mock.patch.object(
        boto3.Session, "get_credentials", autospec=True, side_effect=boto3.Session.get_credentials
    ) as looked_up:
        put(open_store(f"{bucket}/step-1"), "file")
        lookups = looked_up.call_count
        put(open_store(f"{bucket}/step-2"), "file")
        assert looked_up.call_count == lookups > 0
    config = tmp_path / "config"
    config.write_text(config.read_text().replace(SECRET_KEY, "revoked"))
    with pytest.raises(StorageError, match="403"):
        open_store(bucket).list()


def test_a_ready_client_is_copied_once(s3, bucket):
    client, other = client_for(s3, "one"), client_for(s3, "other")
    assert open_store(client)._bucket is open_store(client)._bucket
    assert open_store(other).url() == f"s3://{s3.bucket}/other"


def test_parts_are_not_retried_for_longer_than_their_signature_lasts(bucket):
    os.environ["SHARDFMT_RETRY_SECONDS"] = "86400"
    assert open_store(bucket)._bucket.uploader.retry_config["retry_timeout"] < timedelta(minutes=5)


@pytest.fixture
def private_authority(tmp_path):
    """The PEM file of a new authority, and a server's TLS context with a certificate from it for loopback."""
    if shutil.which("openssl") is None:
        pytest.skip("needs openssl on the PATH, to make certificates")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        f"-addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    return tmp_path / "ca.pem", context


def test_a_server_with_a_private_certificate_needs_its_authority(s3, bucket, tmp_path, private_authority):
    authority, context = private_authority
    with faulty_proxy(tls=context) as proxy:
        with pytest.raises(StorageError, match=r"certificate is not trusted .*AWS_CA_BUNDLE"):
            open_store(bucket).list()
        with mock.patch.dict(os.environ, SSL_CERT_FILE=str(authority)):
            assert open_store(bucket).list() == ({}, [])

        windows = tmp_path / "my bundle.pem"
        windows.write_text(authority.read_text(), encoding="utf-8-sig", newline="\r\n")
        os.environ.update(HOME=str(tmp_path), AWS_CA_BUNDLE="~/my bundle.pem", AWS_TIMEOUT="1s")
        proxy.inject(threading.Event().wait, "GET")  # the other settings still count
        put(open_store(bucket), "file", content(LARGE))
        assert open_store(bucket).walk() == {"file": LARGE}

        for name, said in [("absent.pem", "No such file"), ("ca.key", "holds no certificate")]:
            os.environ["AWS_CA_BUNDLE"] = str(tmp_path / name)
            with pytest.raises(UsageError, match=said):
                open_store(bucket)

        pytest.importorskip("boto3")
        del os.environ["AWS_CA_BUNDLE"]
        use_profile(s3, tmp_path)
        with open(tmp_path / "config", "a") as config:
            config.write(f"ca_bundle = {authority}\n")
        assert open_store(bucket).walk() == {"file": LARGE}
