"""Runs a generated GEMM on made-up inputs, and checks every element that it computed."""

from rocroller.verify.accuracy import Verdict
from rocroller.verify.inputs import Fill
from rocroller.verify.trial import Problem, Trial

__all__ = ["Fill", "Problem", "Trial", "Verdict"]
