"""Runs random kernels on the emulator for a while: `python tests/soak.py MINUTES [FIRST_SEED]`.

It takes turns among stated Solutions, chosen ones, client flags, expression trees and layouts, over
all AMD chips. A wrong result, a finding or a traceback is printed with its seed.
"""

import contextlib
import io
import itertools
import runpy
import sys
import time
from collections import Counter
from pathlib import Path

from support import gemms
from support.client import gemm
from support.random_flags import random_flags
from support.random_gemms import AMD_ARCHS, chosen_gemm, random_gemm

from rocroller import settings
from rocroller.errors import Error, InternalError

LIBRARY = runpy.run_path(str(Path(__file__).with_name("api") / "test_kernels.py"))


def stated(seed):
    case = random_gemm(seed, AMD_ARCHS)
    try:
        kernel = gemms.generate(case)
    except InternalError:
        raise
    except Error as refusal:
        assert "; use " in str(refusal)
        return "refused"
    gemms.check(case, kernel)


def chosen(seed):
    gemms.check(chosen_gemm(seed))


def flags(seed):
    outcome = gemm("generate validate", *random_flags(seed))
    assert outcome.correct or outcome.is_refusal, outcome.err
    return None if outcome.correct else "refused"


KINDS = [
    stated,
    chosen,
    flags,
    LIBRARY["test_random_expression_trees"],
    LIBRARY["test_random_layouts_and_broadcasts"],
]


def main(minutes, first_seed=0):
    settings.set("cache", False)
    counts, end = Counter(), time.monotonic() + 60 * float(minutes)
    for seed in itertools.takewhile(
        lambda _: time.monotonic() < end, itertools.count(int(first_seed))
    ):
        for kind in KINDS:
            try:
                with contextlib.redirect_stderr(io.StringIO()):
                    counts[kind(seed) or "right"] += 1
            except Exception as error:
                counts["failed"] += 1
                print(f"{kind.__name__}({seed}): {error!r:.400}", flush=True)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("right", "refused", "failed")))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
