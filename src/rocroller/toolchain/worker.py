"""The child processes that run LLVM's library. They are kept, as they start slower than they work.

Each family of chips has its own, since LLVM keeps the defaults of `s_wait_alu` from the first chip
that it assembles one for.
"""

import atexit
import marshal
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rocroller.errors import Error
from rocroller.toolchain import llvm
from rocroller.toolchain.chips import CHIPS

# By process, since a forked child must share neither its parent's pipes nor a lock that is held.
_WORKERS: "dict[tuple[int, Path, str], _Worker]" = {}
_LOCKS: dict[int, threading.Lock] = {}


class Answer(NamedTuple):
    output: bytes  # empty after an error or a crash
    messages: bytes


def ask(library: Path, service: str, chip: str, features: str, given: bytes) -> Answer | None:
    """One of the services of `library.py`. None if the library does not load."""
    import signal

    arguments = given, chip.encode(), features.encode()
    request = marshal.dumps((service, _folder(), llvm.TIME_LIMIT_SECONDS, arguments))
    for _ in range(2):  # a worker may have been killed since its last answer
        with _LOCKS.setdefault(os.getpid(), threading.Lock()):
            worker = _worker(library, chip)
            answer, status = worker.answer(request), worker.exit_status
        if status == -signal.SIGALRM:
            raise Error(f"LLVM did not finish in {llvm.TIME_LIMIT_SECONDS} s")
        if -status not in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
            return answer
    raise Error("LLVM's process was killed; is the memory full?")


def _folder() -> str:
    """Where `.include` looks."""
    try:
        return os.getcwd() if os.access(os.curdir, os.X_OK) else os.sep
    except OSError:  # it has been removed
        return os.sep


class _Worker:
    def __init__(self, library: Path) -> None:
        import subprocess
        import tempfile

        script = Path(__file__).with_name("library.py")
        # A file, unlike a pipe, cannot fill up, and holds the last words of a process that ends.
        self._messages = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(script), str(library)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._messages,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        atexit.register(self._stop, os.getpid())

    @property
    def has_ended(self) -> bool:
        return self._messages.closed

    @property
    def exit_status(self) -> int:
        return self._process.returncode or 0

    def answer(self, request: bytes) -> Answer | None:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        try:
            requests.write(request)
            requests.flush()
            output = marshal.load(answers)
        except (OSError, ValueError, EOFError):
            self._process.wait()  # for its own exit status
            return Answer(b"", self._stop(os.getpid()))
        except BaseException:  # interrupted mid-answer
            self._stop(os.getpid())
            raise
        return None if output is None else Answer(output, self._take_messages())

    def _take_messages(self) -> bytes:
        self._messages.seek(0)
        messages = self._messages.read()
        self._messages.seek(0)
        self._messages.truncate()
        return messages

    def _stop(self, owner: int) -> bytes:
        """End the process, and give its last messages."""
        if owner != os.getpid() or self.has_ended:
            return b""
        self._process.kill()
        self._process.wait()
        with suppress(OSError), self._process:  # leaving it closes the pipes
            pass
        with self._messages:
            return self._take_messages()


def _worker(library: Path, chip: str) -> _Worker:
    key = os.getpid(), library, CHIPS[chip].family
    if key not in _WORKERS or _WORKERS[key].has_ended:
        _WORKERS[key] = _Worker(library)
    return _WORKERS[key]
