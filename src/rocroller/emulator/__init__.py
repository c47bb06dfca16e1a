"""Run AMD GPU code objects on the CPU, and check them for what would go wrong on hardware."""

from rocroller.emulator.machine import run
from rocroller.emulator.report import BankConflicts, Finding, Report
from rocroller.emulator.timing import Estimate, InstructionCost, estimate
from rocroller.toolchain import assemble

__all__ = [
    "BankConflicts",
    "Estimate",
    "Finding",
    "InstructionCost",
    "Report",
    "assemble",
    "estimate",
    "run",
]
