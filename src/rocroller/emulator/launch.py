"""A launch: its checked shape, its memory, and the registers that its waves start with."""

import operator
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from rocroller.emulator import arguments
from rocroller.emulator.arguments import Triple
from rocroller.emulator.descriptor import fields_of
from rocroller.emulator.integers import ceil_div
from rocroller.emulator.isa import registers
from rocroller.emulator.isa.registers import EXEC, TTMP, Array, RegisterFile, scalars, vectors
from rocroller.emulator.memory import GlobalMemory
from rocroller.emulator.program import DecodedKernel
from rocroller.emulator.report import WaveId
from rocroller.errors import Error

_MOST_LANES, _MOST_PRIVATE_BYTES = 1024, 1 << 17
_MOST_IMAGE_BYTES = 1 << 28
_LARGEST_CLUSTER = 16
_MOST_WORKGROUPS = 1 << 48
# With preloaded arguments the hardware skips the code that would load them. gfx1250 has none.
_PRELOAD_PROLOGUE_BYTES = 256
# A descriptor of private memory: lanes interleaved, and no limit.
_PRIVATE_BUFFER = (0, 1 << 31, 0xFFFFFFFF, 1 << 23)


def _triple(value: Any, what: str, fill: int) -> Triple:
    try:
        items = [*map(operator.index, islice(value, 4) if np.iterable(value) else [value])]
    except TypeError:
        items = []
    if not 1 <= len(items) <= 3 or not all(0 <= item < 1 << 32 for item in items):
        raise Error(f"{what} must be one to three whole numbers below 2^32, not {value!r:.60}")
    x, y, z = items + [fill] * (3 - len(items))
    return x, y, z


class Dispatch:
    def __init__(
        self,
        program: DecodedKernel,
        kernel: str | None,
        grid: Any,
        block: Any,
        args: Sequence[Any],
        dynamic_lds: int = 0,
        workgroups: Sequence[Any] | None = None,
        cluster: Any = None,
    ) -> None:
        self.program, self.chip = program, program.chip
        self.kernel = program.code_object.kernel(kernel)
        self.descriptor, self._fields = self.kernel.descriptor, fields_of(self.kernel, self.chip)
        self.grid, self.block = _triple(grid, "the grid", 1), _triple(block, "the block", 1)
        declared = self.kernel.metadata.get(".cluster_dims") or 1
        self.cluster = _triple(declared if cluster is None else cluster, "the cluster", 1)
        if not isinstance(dynamic_lds, int | np.integer) or dynamic_lds < 0:
            raise Error(f"dynamic_lds must be a whole number of bytes, not {dynamic_lds!r:.60}")
        self.lds_bytes = self.descriptor.lds_bytes + int(dynamic_lds)
        self.lds_stride = self.lds_bytes + -self.lds_bytes % 16  # between workgroups of a batch
        self.waves_per_workgroup = ceil_div(prod(self.block), self.chip.lanes)
        self._sample = None if workgroups is None else self._checked_sample(workgroups)
        self.workgroup_count = prod(self.grid) if self._sample is None else len(self._sample)
        self._check()
        self.allocated = self._allocated_registers()
        self.entry = self.kernel.address
        if self._fields.preloaded_words and not self.chip.is_gfx125x:
            self.entry += _PRELOAD_PROLOGUE_BYTES

        self.args = arguments.typed(self.kernel, args)  # keeps alive what `memory` points into
        self.memory = GlobalMemory()
        hidden = arguments.hidden_values(self.grid, self.block, int(dynamic_lds))
        argument_block = arguments.pack(self.kernel, self.args, self.memory, hidden)
        self._user_words = self._user_scalars(argument_block)
        self.code_base = self.memory.add_constant("the code object", self._image())

    @property
    def scalars_at_start(self) -> int:
        """The user SGPRs, and those after them that say which workgroup this is."""
        fields = self._fields
        info = 1 if fields.has_workgroup_info else 0
        return fields.user_sgprs + fields.workgroup_axes.bit_count() + info

    @property
    def vector_registers(self) -> int:
        """What a lane takes of the register file."""
        return self._fields.vgpr_blocks * self.chip.vgpr_block

    @property
    def spans_two_cus(self) -> bool:
        """Whether a workgroup may, as it does in RDNA's WGP mode."""
        return bool(self._fields.is_wgp_mode)

    def _checked_sample(self, workgroups: Sequence[Any]) -> list[Triple]:
        if not np.iterable(workgroups):
            raise Error(f"workgroups must list the (x, y, z) to run, not {workgroups!r:.60}")
        sample = list(dict.fromkeys(_triple(each, "a workgroup", 0) for each in workgroups))
        for workgroup in sample:
            if any(map(operator.ge, workgroup, self.grid)):
                raise Error(f"workgroup {workgroup} is outside the grid {self.grid}")
        return sample

    def _check(self) -> None:
        name, chip, metadata = self.kernel.name, self.chip, self.kernel.metadata
        most = metadata.get(".max_flat_workgroup_size")
        most = min(most, _MOST_LANES) if isinstance(most, int) else _MOST_LANES
        if not 1 <= prod(self.block) <= most:
            raise Error(f"{name} runs blocks of 1 to {most} work-items, not {self.block}")
        required = metadata.get(".reqd_workgroup_size")
        if required and required != list(self.block):
            raise Error(f"{name} requires the block {required}, not {self.block}")
        if self.workgroup_count > _MOST_WORKGROUPS:
            raise Error(f"the grid {self.grid} has over 2^48 workgroups, which is the limit")
        largest = _LARGEST_CLUSTER if chip.is_gfx125x else 1
        if not 1 <= prod(self.cluster) <= largest:
            raise Error(
                f"a cluster of {chip.name} has 1 to {largest} workgroups, not {self.cluster}"
            )
        if any(map(operator.mod, self.grid, self.cluster)):
            raise Error(f"the grid {self.grid} is no multiple of the cluster {self.cluster}")
        if self.lds_bytes > chip.lds_bytes:
            raise Error(
                f"{name} needs {self.lds_bytes} bytes of LDS; {chip.name} has {chip.lds_bytes}"
            )
        if self.descriptor.private_bytes > _MOST_PRIVATE_BYTES:
            raise Error(
                f"{name} needs more than {_MOST_PRIVATE_BYTES} bytes of private memory a lane"
            )
        if chip.lanes == 32 and not self._fields.is_wave32:
            raise Error(
                f"{name} is built for wave64, but the emulator runs {chip.name} in wave32 only"
            )
        if self._fields.float_mode & registers.ROUNDING:
            raise Error(f"{name} sets a rounding mode; the emulator only rounds to nearest even")

    def _allocated_registers(self) -> int:
        chip, fields = self.chip, self._fields
        total = self.vector_registers
        plain, accumulators = total, total if chip.family == "cdna1" else 0
        if chip.shares_register_file:
            plain = min(total, fields.first_accumulator)
            accumulators = total - plain
        # gfx9 hands out SGPRs in sixteens, and VCC is the last two.
        numbered = min(102, 16 * fields.sgpr_blocks - 2) if chip.generation == 9 else 106
        return (
            registers.ALL_SCALARS ^ scalars(numbered, registers.VCC - numbered)
            | vectors(0, min(plain, chip.vgprs))
            | vectors(registers.FIRST_ACCUMULATOR, min(accumulators, 256))
        )

    @cached_property
    def spare_vectors(self) -> int:
        """VGPRs past `accum_offset` are the accumulation registers under other names.

        Both lie in one file, so a kernel may use those whose other name it never does.
        """
        if not self.chip.shares_register_file:
            return 0
        first, total = self._fields.first_accumulator, self.vector_registers
        taken = self.program.accumulators_named(self.kernel) << registers.SCALAR_ROWS + first
        return vectors(0, min(total, registers.FIRST_ACCUMULATOR)) & ~taken

    def _image(self) -> bytes:
        """The code object as it is loaded, for code that reads its own constants."""
        image = bytearray()
        for address, content in sorted(self.program.code_object.sections.items()):
            if address < _MOST_IMAGE_BYTES:
                image = image.ljust(address, b"\0") + content
        return bytes(image)

    def _user_scalars(self, block: bytes) -> list[int]:
        """The first SGPRs, which are the same in every wave."""
        descriptor = self.descriptor
        block_address = self.memory.add_constant("the argument block", block)
        items = [(g * b) % 2**32 for g, b in zip(self.grid, self.block, strict=True)]
        sizes = descriptor.private_bytes, self.lds_bytes
        packet = struct.pack("<2xH3H2x5I8xQ16x", 3, *self.block, *items, *sizes, block_address)
        packet_address = self.memory.add_constant("the dispatch packet", packet)
        choices = (  # in the order of the descriptor's property bits
            _PRIVATE_BUFFER,
            divmod(packet_address, 2**32)[::-1],
            (0, 0),  # the queue
            divmod(block_address, 2**32)[::-1],
            (0, 0),  # the dispatch's id
            (0, 0),  # flat scratch
            (descriptor.private_bytes,),
        )
        words = [
            w for bit, each in enumerate(choices) if descriptor.properties >> bit & 1 for w in each
        ]
        first, count = self._fields.first_preloaded, self._fields.preloaded_words
        return words + np.frombuffer(block, np.uint32)[first : first + min(count, 32)].tolist()

    def workgroup(self, number: int) -> Triple:
        """The position of the workgroup that starts `number`-th."""
        if self._sample is not None:
            return self._sample[number]
        width, height, _ = self.grid
        return number % width, number // width % height, number // (width * height)

    def wave(self, number: int) -> WaveId:
        workgroup, within = divmod(int(number), self.waves_per_workgroup)
        return WaveId(self.workgroup(workgroup), within)

    def batches(self, most_waves: int) -> Iterator[list[int]]:
        """The workgroups' numbers, a few at a time."""
        numbers = iter(range(self.workgroup_count))
        while batch := list(islice(numbers, max(1, most_waves // self.waves_per_workgroup))):
            yield batch

    def _positions(self, *position: Array) -> dict[int, Array]:
        """gfx12's TTMPs that say where a workgroup is: its cluster, and its place in that."""
        (x, y, z), inside = np.divmod(position, np.array(self.cluster)[:, None])
        values = {TTMP + 9: x, TTMP + 7: y | z << 16}
        if self.chip.is_gfx125x:
            digits = (*inside, *(size - 1 for size in (*self.cluster, prod(self.cluster))))
            values[TTMP + 6] = sum(digit << 4 * place for place, digit in enumerate(digits))
        return values

    def start(self, waves: Array) -> tuple[RegisterFile, int]:
        """The registers of the numbered waves at launch, and the set of those that are defined."""
        chip, fields = self.chip, self._fields
        rows = self.allocated.bit_length() - registers.SCALAR_ROWS
        state = RegisterFile(
            np.full((rows, len(waves), chip.lanes), 0xFFFFFFFF, np.uint32),
            np.full((registers.SCALAR_ROWS, len(waves), 1), 0xFFFFFFFF, np.uint32),
            mode=fields.float_mode | registers.SATURATE_NARROW * fields.saturates_narrow,
        )
        workgroups, within = np.divmod(waves, self.waves_per_workgroup)
        x, y, z = np.array([self.workgroup(number) for number in workgroups.tolist()]).T
        values: dict[int, Any] = dict(enumerate(self._user_words))
        system = [at for axis, at in enumerate((x, y, z)) if fields.workgroup_axes >> axis & 1]
        if chip.generation == 12:
            system = []
            values |= self._positions(x, y, z) | {TTMP + 8: within << 25}
        if fields.has_workgroup_info:
            first_wave = np.where(within == 0, 1 << 31, 0)
            system.append(first_wave | within << 20 | self.waves_per_workgroup)
        if fields.has_private_offset:
            system.append(0 * x)  # the wave's offset in private memory
        values |= dict(enumerate(system, fields.user_sgprs))
        for row, value in values.items():
            state.s[row, :, 0] = value
        state.s[registers.SCC] = 1

        item = within[:, None] * chip.lanes + np.arange(chip.lanes)
        state.set_lane_mask(EXEC, item < prod(self.block))
        state.exec_changed()
        width, height, _ = self.block
        ids = [item % width, item // width % height, item // (width * height)]
        ids = ids[: fields.workitem_axes]
        if chip.packs_workitem_ids:
            ids = [sum(each << 10 * axis for axis, each in enumerate(ids))]
        state.v[: len(ids)] = ids
        return state, sum(map(scalars, values)) | registers.EXEC_BITS | vectors(0, len(ids))
