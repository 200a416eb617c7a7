"""A process that answers each line of JSON with another."""

import json
import subprocess
import threading
from contextlib import suppress
from typing import Self

from tools.conformance.corpus import Json


class Failure(Exception):
    """The implementation did not do what the specification says."""


class Session:
    """Starts its process when it is first needed, and again after that has died."""

    def __init__(self, command: list[str], timeout: float) -> None:
        self._command, self._timeout = command, timeout
        self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def ask(self, request: Json) -> Json:
        """The answer to a request. Without a well-formed one, the process is stopped and the case fails."""
        line = self._exchange(json.dumps(request).encode() + b"\n")
        try:
            answer = json.loads(line)
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or ("ok" in answer) == ("error" in answer):
            self._stop()
            raise Failure(f"{line!r:.200} is no answer" if line else "the process ended or fell silent")
        return answer

    def _exchange(self, line: bytes) -> bytes:
        """Write a line and read one, on a thread, since either may block. Returns nothing after a timeout."""
        if self._process is None:
            try:
                self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            except OSError as error:
                raise Failure(f"{self._command[0]} cannot be started: {error}") from None
        process, answers = self._process, []

        def write_and_read() -> None:
            with suppress(OSError, ValueError):
                process.stdin.write(line)
                process.stdin.flush()
                answers.append(process.stdout.readline())

        self._io_thread = threading.Thread(target=write_and_read, daemon=True)
        self._io_thread.start()
        self._io_thread.join(self._timeout)
        return answers[0] if answers else b""

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        if not self._io_thread.is_alive():
            with suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(min(self._timeout, 5))
        process.kill()
        process.wait()
        self._io_thread.join(1)
        if not self._io_thread.is_alive():  # else a child of the process still holds the pipes open
            for pipe in (process.stdin, process.stdout):
                with suppress(OSError):
                    pipe.close()
