"""What the chooser assumes of each family of chips, beyond what a Target records."""

from typing import NamedTuple


class Assumptions(NamedTuple):
    # Chips before CDNA3 have half its L1, and on RDNA up to twice as many workgroups share one.
    l1_lines: int = 128
    # The timing model lets other workgroups hide a single buffer's second barrier almost wholly.
    # Nothing measured on gfx12 bears that out, so there two buffers come first.
    wants_two_buffers: bool = False


ASSUMPTIONS = {
    **dict.fromkeys(("cdna1", "cdna2", "rdna1", "rdna2", "rdna3"), Assumptions()),
    **dict.fromkeys(("cdna3", "cdna4"), Assumptions(l1_lines=256)),
    **dict.fromkeys(("rdna4", "gfx125x"), Assumptions(wants_two_buffers=True)),
}
