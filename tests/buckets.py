"""For tests that use the `bucket` fixture: a process of their own, and a proxy that injects faults."""

import functools
import multiprocessing
import os
import socket
import threading
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import urlsplit

import pytest

from tools.s3_server import HOST, S3Server

ALWAYS = float("inf")


def forked(test):
    """`test`, run in a child. A process that has used obstore can no longer fork ranks that do."""

    def child(pipe, arguments):
        try:
            test(**arguments)
            pipe.send(("passed", ""))
        except pytest.skip.Exception as skip:
            pipe.send(("skipped", str(skip)))
        except BaseException:
            pipe.send(("failed", traceback.format_exc()))

    @functools.wraps(test)
    def run(**arguments):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=child, args=(theirs, arguments))
        process.start()
        theirs.close()
        try:
            verdict, text = ours.recv()
        finally:
            process.kill()
            process.join()
        if verdict == "skipped":
            pytest.skip(text)
        if verdict == "failed":
            pytest.fail(text, pytrace=False)

    return run


@dataclass
class Fault:
    """What befalls the next `times` requests whose line, such as `GET /bucket/key`, has all of `words`.

    `effect` is a status to answer with, in place of the server; or a function to call before the server is
    asked; or, once the server has acted, "cut" (half of the answer), "lost" (none of it) or "503".
    """

    effect: object
    words: tuple[str, ...]
    times: float
    body: bytes
    hits: int = 0


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Handler)
        self.upstream = upstream
        self.requests = []
        self.faults = []
        self.dropped_headers = set()
        self._lock = threading.Lock()

    def inject(self, effect, *words, times=1, body=b""):
        self.faults.append(Fault(effect, words, times, body))
        return self.faults[-1]

    def seen(self, *words):
        return [line for line in self.requests if all(word in line for word in words)]

    def fault_for(self, line):
        with self._lock:
            self.requests.append(line)
            for fault in self.faults:
                if fault.hits < fault.times and all(word in line for word in fault.words):
                    fault.hits += 1
                    return fault
        return Fault(None, (), 0, b"")

    def handle_error(self, request, client_address):
        """A client that gives up hangs up, which is no fault of the proxy."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault_for(f"{self.command} {self.path}")
        if isinstance(fault.effect, int):
            return self.answer(fault.effect, {}, fault.body)
        if callable(fault.effect):
            fault.effect()
        status, headers, body = self.ask(content)
        if fault.effect == "503":
            return self.answer(503, {}, b"")
        if fault.effect != "lost":
            self.answer(status, headers, body, len(body) // 2 if fault.effect == "cut" else None)
        if fault.effect in ("cut", "lost"):
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask(self, content):
        """The Host header is passed on as it came, since the signature covers it."""
        connection = HTTPConnection(HOST, self.server.upstream)
        try:
            connection.request(self.command, self.path, content, dict(self.headers))
            response = connection.getresponse()
            return (
                response.status,
                {name.lower(): text for name, text in response.getheaders()},
                response.read(),
            )
        finally:
            connection.close()

    def answer(self, status, headers, body, sent=None):
        self.send_response_only(status)
        for name, text in {"content-length": len(body), **headers}.items():
            if name not in {"transfer-encoding", "connection", *self.server.dropped_headers}:
                self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])


@contextmanager
def faulty_proxy(tls=None):
    """Stores that are opened inside this block reach the test's server through the proxy.

    With `tls`, a server's `SSLContext`, the proxy speaks HTTPS.
    """
    with Proxy(urlsplit(os.environ["AWS_ENDPOINT_URL"]).port) as proxy:
        environment = S3Server(proxy.server_port).environment
        if tls is not None:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
            environment = {name: value.replace("http://", "https://") for name, value in environment.items()}
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with mock.patch.dict(os.environ, environment):
                yield proxy
        finally:
            proxy.shutdown()
