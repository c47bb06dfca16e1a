"""Runs a generated GEMM or attention on made-up inputs, and checks what it computed."""

from rocroller.verify.accuracy import Verdict
from rocroller.verify.inputs import Fill
from rocroller.verify.trial import Trial, TrialInputs

__all__ = ["Fill", "Trial", "TrialInputs", "Verdict"]
