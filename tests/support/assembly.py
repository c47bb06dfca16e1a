"""Small hand-written kernels. They take two pointers, which are in s[8:9] and s[10:11].

v0 is the work-item, v1 four times that, and s2 the workgroup (s15 on gfx1100, ttmp9 on gfx12).
`;` parts lines.
"""

import numpy as np

from rocroller import emulator


def source(body, arch="gfx942", lds=0, vgprs=64, directives=()):
    is_new = arch.startswith(("gfx11", "gfx12"))
    fields = [
        "user_sgpr_kernarg_segment_ptr 1",
        f"group_segment_fixed_size {lds}",
        f"next_free_vgpr {vgprs}",
        "next_free_sgpr 32",
        *(["accum_offset 48"] if arch[:6] in ("gfx90a", "gfx942", "gfx950") else []),
        *([] if arch.startswith("gfx9") else ["wavefront_size32 1"]),
        *(["user_sgpr_count 15"] if arch == "gfx1100" else []),
        *directives,
    ]
    lines = [
        *(".text", ".globl k", ".p2align 8", ".type k,@function", "k:"),
        f"s_load_{'b128' if is_new else 'dwordx4'} s[8:11], s[0:1], 0",
        "v_lshlrev_b32 v1, 2, v0",
        "s_wait_kmcnt 0" if arch.startswith("gfx12") else "s_waitcnt lgkmcnt(0)",
        *(line.strip() for line in body.replace(";", "\n").splitlines()),
        *("s_endpgm", ".rodata", ".p2align 6", ".amdhsa_kernel k"),
        *(f".amdhsa_{field}" for field in fields),
        ".end_amdhsa_kernel",
    ]
    return "\n".join(lines) + "\n"


def run(body, arch="gfx942", grid=1, block=64, args=None, options=None, **descriptor):
    """The report, and the first array: 1024 dwords of zeros. The second counts up from 0."""
    if args is None:
        args = [np.zeros(1024, np.uint32), np.arange(1024, dtype=np.uint32)]
    code_object = emulator.assemble(source(body, arch, **descriptor), arch)
    return emulator.run(code_object, grid, block, args, **(options or {})), args[0]


def kinds(body, *args, **options):
    """The kinds of finding that a kernel gives."""
    return {finding.kind for finding in run(body, *args, **options)[0].findings}
