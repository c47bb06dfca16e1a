"""Brings a product's first weights into L2, while the stream's last kernel is still running.

A prefetch returns no value, and every store passes through L2. So it is right even if that kernel
is writing the weights, and nobody has to know whether they are constant.
"""

from __future__ import annotations

from collections.abc import Mapping

from rocroller import expr
from rocroller.hopper import padding
from rocroller.hopper.copying import Copier
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.staging import StagedOperand
from rocroller.hopper.tma import TmaTiles
from rocroller.hopper.work import ClusterSchedule
from rocroller.hopper.workgroup import Workgroup

# Of weights, for each workgroup. Whole models were measured to lose from 64 KiB on, where the
# running kernel's own loads queue behind them.
PREFETCHED_BYTES = 32 * 1024
_MOST_ROWS = 64  # of a tile. With more, memory seldom sets the time
_WARP = 3  # of the producer. The first is then free to load as soon as it may


def prefetch_weights(
    machine: PtxMachine,
    plan: HopperPlan,
    group: Workgroup,
    schedule: ClusterSchedule,
    tiles: Mapping[StagedOperand, TmaTiles],
) -> None:
    """For the producer, before it waits: its first item's first K steps, and first scales."""
    ptx, (_, along) = machine.ptx, plan.axes
    weights = [each for each in plan.operands.values() if each.axis == along]
    most = PREFETCHED_BYTES // sum(each.layout.size // each.multicast for each in weights)
    if not most or not _can_pay(plan):
        return
    ptx.comment("prefetch the first weights")
    with ptx.when(expr.equal(group.warp, _WARP)), schedule.items(only_first=True) as item:
        first, depth = item.first_step * plan.tile[plan.k], plan.tile[plan.k]
        with ptx.one_lane(), ptx.repeat("prefetch", expr.minimum(item.steps, most)) as step:
            for operand in weights:
                tiles[operand].prefetch({**item.corner, plan.k: first + step * depth})
        # The next steps' scales mostly lie in the same sectors.
        Copier(machine, plan, group, item, first, None).prefetch_tables(along)


def _can_pay(plan: HopperPlan) -> bool:
    """Only memory says which weights a group has, and a padded copy does not exist yet."""
    is_known = not plan.dots.program.groups and not padding.copies_of(plan.dots)
    return is_known and not plan.copies and plan.tile[plan.axes[0]] <= _MOST_ROWS
