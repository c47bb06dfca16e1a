"""A chain as one kernel: a producer warpgroup feeds the consumers through three rings."""

from __future__ import annotations

from rocroller import expr
from rocroller.contract import COUNTER_BYTES, Contract, Predicate
from rocroller.hopper import tma
from rocroller.hopper.chain.consumer import ChainConsumer
from rocroller.hopper.chain.plan import HopperChainPlan
from rocroller.hopper.chain.producer import ChainProducer
from rocroller.hopper.chain.results import slot_bytes
from rocroller.hopper.chain.rings import ITEM_COUNTER, Items, Rings, TileRing
from rocroller.hopper.checks import block_of
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.workgroup import Warpgroups


def write_chain(ptx: Ptx, plan: HopperChainPlan) -> Contract:
    plan.check()
    block = block_of(plan.solution, plan.threads)
    machine = PtxMachine(ptx, block)
    group, items = Warpgroups(machine), Items(machine, plan)
    rings = Rings(*(TileRing(machine, plan, group, staged) for staged in plan.staged))
    producer = ChainProducer(machine, plan, group, rings, items)
    with ptx.when(group.is_producer), group.leader():
        producer.prefetch_maps()
        for ring in rings:
            ring.initialize()
        ptx.emit("fence.mbarrier_init.release.cluster")
    machine.barrier()
    group.specialise(
        plan.registers, producer.run, ChainConsumer(machine, plan, group, rings, items).run
    )

    predicates = [Predicate(expr.less(items.count, 2**30), "under 2^30 tiles")]
    workspace_bytes: expr.Int = COUNTER_BYTES if plan.draws_items else 0
    if items.parts != 1:
        workspace_bytes = items.count * slot_bytes(plan) + COUNTER_BYTES
        most = ITEM_COUNTER // (4 * plan.consumers)
        predicates.append(Predicate(expr.at_most(items.tiles, most), f"{most} tiles at most"))
    return ptx.contract(
        items.grid,
        block,
        [*predicates, *tma.predicates(ptx.tensor_maps)],
        workspace_bytes=workspace_bytes,
        dynamic_lds=plan.shared_bytes,
        launch_parameters=items.launch_parameters,
    )
