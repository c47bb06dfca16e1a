"""A functional simulator of the PTX that we generate, so that tests can run it with no card.

    with simulated_hopper() as gpu:
        y = rr.compile(function, x, w, arch="sm_90a")(x, w)  # on NumPy arrays
        gemms.check(case, gpu=gpu)

It is a second opinion: it imports nothing of the back end, and its layouts were checked against
CUTLASS's. What PTX leaves undefined raises a Fault or gives poison, and so does unknown PTX.

It does not model ptxas, the weak memory model, races between the lanes of one warp, the error of
`.approx` functions, or the bits that tensor cores drop from a sum.
"""

from support.ptx.device import SimulatedHopper, simulated_hopper
from support.ptx.parsing import Fault

__all__ = ["Fault", "SimulatedHopper", "simulated_hopper"]
