"""Kernels, names and damaged files for the tests of the analysis tools."""

import random

from rocroller import settings
from support.client import gemm

SMALL = "--arch=gfx942 --hgemm --M=128 --N=128 --K=128 --wgts=64x64x16 --trans_A=T"
NASTY = '="x"\'</script><script>alert(1)</script><img src=x onerror=alert(1)>|$a_$'


class Word:
    """A word that `support.client.run` does not split."""

    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text


def watched(flags=SMALL, **more):
    """Generates a kernel into k.s, k.s.live and k.log."""
    wanted = {"save_assembly": 1, "kernel_analysis": 1, "assembly_file": "k.s"}
    wanted |= {"log_level": "Debug", "log_file": "k.log", "log_console": 0}
    with settings.override(**(wanted | more)):
        outcome = gemm("generate", flags)
    assert outcome.code == 0, outcome.err


def damaged(data, count):
    """Copies of `data`, each cut short, or with bytes dropped, repeated or replaced."""
    pick = random.Random(0)
    junk = [b"", b"\xff", b"\0", b"\n", b"-", b"9" * 30, b"[", b"{", b'"', b"|", b": ", b"null"]
    for _ in range(count):
        start = pick.randrange(len(data))
        end = start + pick.choice([1, 1, 2, 8, 60, len(data)])
        yield (
            data[:start] + pick.choice([*junk, pick.randbytes(2), data[start:end] * 2]) + data[end:]
        )


def is_clean(outcome):
    """It worked, or it gave one line."""
    errors = [line for line in outcome.err.splitlines() if ": error: " in line]
    return outcome.code == 0 or (outcome.code == 1 and len(errors) == 1)
