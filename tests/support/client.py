"""Runs the `rocroller` command in this process."""

import contextlib
import io
from typing import NamedTuple

from rocroller import logs
from rocroller.cli.main import exit_code, rocroller

INT4_B = "--type_B=uint4 --scaleType_B=half --zeroType_B=uint8"
BLOCK_FP8 = (
    "--type_A=fp8 --scaleType_A=float --scaleBlock_A=1x128 "
    "--type_B=fp8 --scaleType_B=float --scaleBlock_B=128x128"
)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def correct(self):
        return self.code == 0 and "Result: Correct" in self.out

    @property
    def is_refusal(self):
        """A conflict was named, and it was not one that the generator should have seen earlier."""
        return self.code in (1, 3) and "internal" not in self.err and "assembl" not in self.err


def run(*words):
    """A string is split at spaces; any other word stays whole."""
    args = [
        part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])
    ]
    out, err = io.StringIO(), io.StringIO()
    logs._noticed.clear()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = exit_code(rocroller, args, "rocroller")
    return Outcome(code, out.getvalue(), err.getvalue())


def gemm(*words):
    return run("gemm", *words)
