"""A kernel's modelled speed against its chip's matrix and memory peaks."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import suppress

from rocroller.emulator.isa import operations
from rocroller.emulator.isa.chips import Chip, chip_named
from rocroller.emulator.isa.decode import Unknown
from rocroller.emulator.timing.hardware import HARDWARE, SIMDS
from rocroller.tools import html
from rocroller.tools.html import Html
from rocroller.tools.plot import COLOURS, Axis, Plot
from rocroller.tools.report.subject import Subject

_THROTTLED = 0.9  # of the peak clock


def roofline(subject: Subject) -> Html | None:
    estimate = subject.estimate
    if not estimate or not estimate.microseconds or not estimate.memory_bytes:
        return None
    chip = chip_named(subject.arch.partition(":")[0])
    hardware, seconds = HARDWARE[chip.family], estimate.microseconds / 1e6
    bandwidth, moved = hardware.peak_terabytes_per_s, estimate.memory_bytes
    traffic = f"{moved / 1e6:,.1f} MB go to and from memory, at {moved / seconds / 1e12:.2f} TB/s"
    traffic += f" of the peak {bandwidth:g}."
    per_cycle = _operations_per_cycle(subject, chip) * SIMDS * hardware.cus / hardware.cus_per_unit
    if subject.generated and subject.generated.command.product:
        command, sizes = subject.generated.command, subject.sizes
        depth = sum(sizes[product.depth] for product in command.products)
        work = 2.0 * depth * math.prod(sizes[axis] for axis in command.axes)
    else:  # all that the matrix pipes do, which counts the padding of edge tiles too
        work = per_cycle * estimate.breakdown["matrix"] * estimate.clock_ghz * 1e3
    if not work or not per_cycle:
        return html.note(f"Modelled: {traffic} No matrix instruction runs.")
    peak = per_cycle * hardware.peak_ghz / 1e3
    speed, intensity = work / seconds / 1e12, work / moved
    ridge = peak / bandwidth
    left, right = min(intensity, ridge) / 12, max(intensity, ridge) * 12
    plot = Plot(
        Axis("operations per byte of memory traffic", left, right, logarithmic=True),
        Axis("TFLOP/s", min(speed / 2, left * bandwidth), peak * 2, logarithmic=True),
    )
    plot.line([(left, left * bandwidth), (ridge, peak), (right, peak)], "#1c2330")
    roof = f"peak {peak:,.0f} at {hardware.peak_ghz:g} GHz"
    plot.text((right, peak), roof, dy=-6, text_anchor="end")
    plot.dot((intensity, speed), COLOURS[1], f"{intensity:,.0f} operations per byte")
    plot.text((intensity, speed), f"{speed:,.4g}, modelled", dx=8, dy=14)
    share = f"{speed:,.4g} TFLOP/s is {speed / min(peak, intensity * bandwidth):.0%} of the roof."
    notes = [html.note(f"Modelled: {share} {traffic}")]
    if estimate.clock_ghz < _THROTTLED * hardware.peak_ghz:
        lowered = peak * estimate.clock_ghz / hardware.peak_ghz
        plot.line([(lowered / bandwidth, lowered), (right, lowered)], "#1c2330", stroke_dasharray=4)
        clock = f"To keep within its power, the chip slows to {estimate.clock_ghz:.2f} GHz under"
        notes.append(
            html.note(f"{clock} this load. The dashed line is the peak then, {lowered:,.0f}.")
        )
    return html.join(notes, plot.svg())


def _operations_per_cycle(subject: Subject, chip: Chip) -> float:
    """Of one SIMD, with the matrix instruction that the kernel has most of."""
    rates: Counter[float] = Counter()
    for line in subject.lines:
        with suppress(Unknown):
            if line.step and line.step.text.startswith(("v_mfma", "v_smfmac", "v_wmma")):
                shape = operations.operation(line.step.text, chip).matrix
                assert shape
                rates[shape.operations_per_cycle] += 1
    return rates.most_common(1)[0][0] if rates else 0
