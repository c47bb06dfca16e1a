"""A timing model of AMD GPUs. It is calibrated against measurements, and is not cycle-accurate.

`workload` traces a few workgroups without their data, `replay` runs that trace against one compute
unit's pipes and its share of memory, and `model` adds up the rounds of workgroups.
"""

from rocroller.emulator.timing.model import Estimate, InstructionCost, estimate

__all__ = ["Estimate", "InstructionCost", "estimate"]
