"""A real S3 server on loopback, for tests and benchmarks: SeaweedFS, from SHARDFMT_WEED or the PATH.

Starting it makes no request through obstore, so the caller can still fork.
"""

import json
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

HOST = "127.0.0.1"
BUCKET = "checkpoints"
ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"

_GRPC_OFFSET = 10_000  # SeaweedFS also listens this far above each port
_PORTS = range(12_000, 22_000)  # so that both lie below the ports that Linux gives to clients
_START_SECONDS = 90


class S3Server(NamedTuple):
    port: int
    bucket: str = BUCKET

    @property
    def endpoint(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that send `s3://` to this server."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,  # or one that is already set would win
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "NO_PROXY": HOST,
        }


def find_weed() -> str | None:
    """The server's program. A SHARDFMT_WEED that is wrong fails at the start, and is not passed over."""
    return os.environ.get("SHARDFMT_WEED") or shutil.which("weed")


@contextmanager
def s3_server() -> Iterator[S3Server]:
    """A server with one empty bucket. It and its data are gone afterwards."""
    weed = find_weed()
    if weed is None:
        raise FileNotFoundError("install SeaweedFS, and put `weed` on the PATH or name it in SHARDFMT_WEED")
    with tempfile.TemporaryDirectory(prefix="shardfmt-s3-") as folder:
        master, volume, filer, s3 = _free_ports(4)
        command = [weed, "server", *_flags(Path(folder), master, volume, filer, s3)]
        log = Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _prepare(filer, s3):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.1)
            yield S3Server(s3)
        finally:
            process.kill()
            process.wait()
            for port in (master, volume, filer, s3):  # no flag moves these sockets
                for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port + _GRPC_OFFSET}.sock"):
                    left.unlink(missing_ok=True)


def _flags(folder: Path, master: int, volume: int, filer: int, s3: int) -> list[str]:
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Read", "Write", "List"],  # not Admin, whose writes would create a missing bucket
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {
        "dir": folder,
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.port": master,
        "master.volumeSizeLimitMB": 1024,
        "volume.port": volume,
        "volume.max": 40,
        "filer.port": filer,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.port": s3,
        "s3.ip.bind": HOST,
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3.sock",
        "s3.config": folder / "s3.json",
    }
    return [f"-{name}={value}" for name, value in flags.items()]


def _free_ports(count: int) -> list[int]:
    ports: list[int] = []
    with ExitStack() as held:
        for port in random.SystemRandom().sample(_PORTS, 1000):
            with suppress(OSError):
                for number in (port, port + _GRPC_OFFSET):
                    held.enter_context(socket.socket()).bind((HOST, number))
                ports.append(port)
            if len(ports) == count:
                return ports
    raise RuntimeError("no free ports on loopback")


def _prepare(filer: int, s3: int) -> bool:
    """Make the bucket by passing a file through it.

    A new master takes one write and then none for some 13 seconds. The second write waits that out here.
    """
    file = f"/buckets/{BUCKET}/ready"
    return (
        _succeeds(s3, "GET", "/status")
        and all(_succeeds(filer, "PUT", file, bytes(1 << 16)) for _ in range(2))
        and _succeeds(filer, "DELETE", file)
    )


def _succeeds(port: int, method: str, path: str, body: bytes | None = None) -> bool:
    connection = HTTPConnection(HOST, port, timeout=20)
    try:
        connection.request(method, path, body)
        return connection.getresponse().status < 300
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
