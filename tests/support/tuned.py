"""The tuned kernels of the benchmarks."""

import runpy
from pathlib import Path

_names = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "tuned.py"))
FLAGS, recipe, kernel = _names["FLAGS"], _names["recipe"], _names["kernel"]
