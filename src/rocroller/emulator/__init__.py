"""Run AMD GPU code objects on the CPU, and check them for what would go wrong on hardware."""

from rocroller.emulator.coverage import unknown_instructions
from rocroller.emulator.machine import run
from rocroller.emulator.report import BankConflicts, Finding, Report
from rocroller.emulator.timing import Estimate, InstructionCost, estimate
from rocroller.emulator.triton_driver import run_triton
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
    "run_triton",
    "unknown_instructions",
]
