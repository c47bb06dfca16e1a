"""Mbarriers, and rings of stages that they guard.

Each stage has two. `full` completes when its bytes have landed, and `empty` when every warp that
reads them is done.
"""

from __future__ import annotations

from rocroller import expr
from rocroller.expr import Int
from rocroller.hopper.ptx import Operand, Ptx

STAGE_BARRIER_BYTES = 16
SEND = "st.async.shared::cluster.mbarrier::complete_tx::bytes"  # a store that an mbarrier counts


class Stages:
    """Each thread keeps its own place in the ring: a stage, and the parity of its round."""

    def __init__(self, ptx: Ptx, count: int, barriers: Int) -> None:
        self._ptx, self._stages, self._barriers = ptx, count, barriers
        self._stage, self._parity = ptx.op("mov.b32", 0), ptx.op("mov.b32", 0)

    def initialize_barriers(self, fillers: int, readers: int) -> None:
        """For one thread, before any other uses the ring."""
        for stage in range(self._stages):
            initialize_barrier(self._ptx, self._full(stage), fillers)
            initialize_barrier(self._ptx, self._empty(stage), readers)

    def full(self, stage: Int) -> str:
        return self._ptx.at(self._full(stage))

    def empty(self, stage: Int) -> str:
        return self._ptx.at(self._empty(stage))

    def next_full(self) -> Int:
        stage, parity = self._advance()
        wait(self._ptx, self.full(stage), parity)
        return stage

    def expect(self, stage: Int, size: Operand) -> None:
        """Say how many bytes TMA brings. The stage cannot be full before this."""
        expect(self._ptx, self.full(stage), size)

    def _full(self, stage: Int) -> Int:
        return self._barriers + stage * STAGE_BARRIER_BYTES

    def _empty(self, stage: Int) -> Int:
        return self._full(stage) + 8

    def _advance(self) -> tuple[Int, Int]:
        ptx = self._ptx
        stage = ptx.index("mov.b32", self._stage, high=self._stages - 1)
        parity = ptx.index("mov.b32", self._parity, high=1)
        wraps = expr.equal(stage, self._stages - 1)
        ptx.emit("mov.b32", self._stage, expr.select(wraps, 0, stage + 1))
        ptx.emit("mov.b32", self._parity, parity ^ wraps)
        return stage, parity


def initialize_barrier(ptx: Ptx, address: Int, arrivals: int) -> None:
    ptx.emit("mbarrier.init.shared::cta.b64", ptx.at(address), arrivals)


def arrive(ptx: Ptx, barrier: str, when: Operand = 1) -> None:
    ptx.emit("mbarrier.arrive.shared::cta.b64", "_", barrier, when=when)


def expect(ptx: Ptx, barrier: str, size: Operand, when: Operand = 1) -> None:
    """Arrive at an mbarrier, and say how many bytes its round must also wait for."""
    ptx.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", barrier, size, when=when)


def wait(ptx: Ptx, barrier: str, parity: Int) -> None:
    """Wait until an mbarrier has completed the round with this parity."""
    again, parity_register = ptx.label("wait"), ptx.operand(parity)
    ptx.place(again)
    done = ptx.op("mbarrier.try_wait.parity.shared::cta.b64", barrier, parity_register, kind="pred")
    ptx.emit(f"@!{done} bra", again)
