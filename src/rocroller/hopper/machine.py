"""A kernel in PTX, as the Machine that `compute` writes to."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext

from rocroller import expr
from rocroller.compute.machine import Alu, Bind, Element, first_offset
from rocroller.contract import WORKSPACE_ADDRESS, Argument
from rocroller.dtypes import DType, bf8, fp8, i32
from rocroller.expr import INDEX_MAX, Int
from rocroller.hopper.arithmetic import PtxAlu, in_register, kind_of
from rocroller.hopper.memory import GlobalAccess
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.registers import even_registers
from rocroller.layout import Layout
from rocroller.program.runs import Run
from rocroller.program.values import Window
from rocroller.solution import Solution

WARP = 32


class PtxMachine:
    def __init__(self, ptx: Ptx, block: tuple[int, int, int]) -> None:
        self.ptx, self.host = ptx, ptx.named
        self.alu: Alu = PtxAlu(ptx)
        self.threads, self.wave_size = math.prod(block), WARP
        self.registers = even_registers(self.threads)
        self.fp8_types: tuple[DType, ...] = (fp8, bf8)
        self.thread: Int = 0
        for name, extent in zip("zyx", block[::-1], strict=True):
            if extent > 1:
                own = ptx.index("mov.u32", f"%tid.{name}", high=extent - 1)
                self.thread = self.thread * extent + own
        self.wave, self.lane = self.thread // WARP, self.thread % WARP
        self.workgroup = ptx.index("mov.u32", "%ctaid.x")
        self.shared = ptx.index("mov.u32", "$shared")

    def await_earlier_kernels(self, solution: Solution) -> None:
        """A kernel may start before the last one has ended. It only prefetches before this."""
        self.ptx.emit("griddepcontrol.wait")
        if solution.launch_next:
            self.ptx.emit("griddepcontrol.launch_dependents")

    def declare(self, argument: Argument) -> Argument:
        return argument

    def materialize(self, value: Int) -> Int:
        if isinstance(value, int):
            return value
        return self.ptx.index("mov.b32", value, high=min(value.high, INDEX_MAX))

    def integer(self, element: Element, is_common: bool) -> Int:
        register = in_register(self.ptx, element, i32)
        return expr.symbol(
            self.ptx.common(register) if is_common else register, INDEX_MAX, -INDEX_MAX
        )

    def variable(self, initial: Int) -> Int:
        return self.ptx.index("mov.b32", initial)

    def assign(self, variable: Int, value: Int) -> None:
        self.ptx.emit("mov.b32", variable, value)

    def when(self, test: Int) -> AbstractContextManager[None]:
        return nullcontext() if test == 1 else self.ptx.when(test)

    def repeat(self, name: str, count: Int) -> AbstractContextManager[Int]:
        return nullcontext(0) if count == 1 else self.ptx.repeat(name, count)

    def section(self, title: str) -> AbstractContextManager[None]:
        self.ptx.comment(title)
        return nullcontext()

    def scope(self, closed: bool = True) -> AbstractContextManager[None]:
        """ptxas decides what to keep in registers."""
        return nullcontext()

    def length(self) -> int:
        return self.ptx.length

    def expect(self, more: int) -> None:
        """PTX has no limit on its length."""

    def variables(self, dtype: DType, count: int) -> list[Element]:
        return [self.ptx.register(kind_of(dtype)) for _ in range(count)]

    def access(
        self, window: Window, layout: Layout, bind: Bind, exists: Int, wanted: Int
    ) -> GlobalAccess:
        first = {
            span.axis: sum(first_offset(self, layout, span.axis), bind(span.start))
            for span in window.spans.values()
        }
        return GlobalAccess(self.ptx, window, first, bind, (exists, wanted))

    def load_index(self, window: Window, bind: Bind, exists: Int) -> Int:
        (word,) = GlobalAccess(self.ptx, window, {}, bind, [exists]).load_words(Run({}))
        return expr.symbol(word, INDEX_MAX, -INDEX_MAX)

    def lds_write(self, dtype: DType, value: Element, address: Int) -> None:
        ptx = self.ptx
        register = in_register(ptx, value, dtype)
        ptx.emit(f"st.shared.{kind_of(dtype)}", ptx.at(self.shared + address), register)

    def lds_read(self, dtype: DType, address: Int) -> Element:
        kind = kind_of(dtype)
        return self.ptx.op(f"ld.shared.{kind}", self.ptx.at(self.shared + address), kind=kind)

    def barrier(self) -> None:
        self.ptx.emit("bar.sync", 0)

    def workspace_write(self, dtype: DType, value: Element, offset: Int) -> None:
        register = in_register(self.ptx, value, dtype)
        self.ptx.emit(f"st.global.cg.{kind_of(dtype)}", self.in_workspace(offset), register)

    def workspace_read(self, dtype: DType, offset: Int) -> Element:
        kind = kind_of(dtype)
        return self.ptx.op(f"ld.global.cg.{kind}", self.in_workspace(offset), kind=kind)

    def arrive(self, counter: Int, count: Int) -> None:
        ptx = self.ptx
        operands = self.in_workspace(counter), ptx.operand(count - 1)
        ptx.emit("bar.warp.sync", -1)  # so that one lane's release covers the others' stores
        ptx.emit("red.release.gpu.global.inc.u32", *operands, when=expr.less(self.lane, 1))

    def await_arrivals(self, counter: Int, count: Int) -> None:
        ptx, address, wanted = self.ptx, self.in_workspace(counter), self.ptx.operand(count)
        ptx.place(again := ptx.label("meet"))
        arrived = ptx.op("ld.acquire.gpu.global.u32", address)
        ptx.emit("bra", again, when=ptx.op("setp.lt.u32", arrived, wanted, kind="pred"))
        ptx.emit("bar.warp.sync", -1)

    def workspace(self, offset: Int) -> str:
        """A register with the address of one of its bytes."""
        start = self.ptx.argument(WORKSPACE_ADDRESS, "pointer", "workspace", "workspace")
        return self.ptx.op("mad.wide.u32", offset, 1, start, kind="b64")

    def in_workspace(self, offset: Int) -> str:
        return f"[{self.workspace(offset)}]"
