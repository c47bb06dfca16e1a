"""LLVM ends the process on code that it cannot compile, so users' modules get a child to end."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from rocroller.amd.rocdl.compiler import place
from rocroller.errors import Error

T = TypeVar("T")


def isolated(origin: str, function: Callable[..., T], *args: Any) -> T:
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        child = context.Process(target=_serve, args=(sender, log.name, function, args), daemon=True)
        child.start()
        sender.close()
        try:
            outcome = results.recv()
        except EOFError:
            outcome = None
        finally:
            child.kill()  # it has answered, or we were interrupted
            child.join()
        complaints = [line.strip() for line in log if "error" in line.lower()]
    if isinstance(outcome, Error) and not complaints:
        raise outcome
    if outcome is None or complaints:
        reason = complaints[0] if complaints else "it crashed"
        message = reason.partition("error: ")[2] or reason
        raise Error(f"{place(reason, origin)}: cannot be compiled for this chip: {message:.400}")
    return outcome[0]


def _serve(sender: Any, log: str, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    os.dup2(os.open(log, os.O_WRONLY), 2)
    try:
        sender.send([function(*args)])
    except Error as error:
        sender.send(error)
