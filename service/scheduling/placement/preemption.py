"""Which running jobs make way for one of higher priority."""

from collections.abc import Collection
from heapq import nsmallest
from typing import NamedTuple

from tuneyard.core.jobs.leases import Ticket

from .fleet import Node, NodeGroup


class Eviction(NamedTuple):
    # Cheapest first: the victims' highest priority, then how many they are. With no victims, room is on its way.
    cost: tuple[float, int]
    node: Node
    victims: list[Ticket]


def _eviction(node: Node, ticket: Ticket, leaving: Collection[str], below: int) -> Eviction | None:
    lacking, lesser = ticket.slots - len(node.free), []
    for tenant, slots in node.tenants:
        if tenant.job_id in leaving:
            lacking -= slots
        elif tenant.priority < below:
            lesser.append((tenant.priority, -tenant.sequence, slots, tenant))
    if lacking <= 0:
        return Eviction((float("-inf"), 0), node, [])
    lesser.sort()
    for count, (priority, _, slots, _) in enumerate(lesser, 1):
        lacking -= slots
        if lacking <= 0:
            victims = []
            # The last one may free so much that smaller ones before it can stay.
            for *_, slots, tenant in reversed(lesser[:count]):
                if lacking + slots <= 0:
                    lacking += slots
                else:
                    victims.append(tenant)
            return Eviction((priority, len(victims)), node, victims)
    return None


def leaving_jobs(running: Collection[Ticket]) -> set[str]:
    return {each.job_id for each in running if each.lease and (each.lease.stop or each.lease.is_broken)}


def cheapest_evictions(
    group: NodeGroup, ticket: Ticket, shunned: Collection[str], leaving: Collection[str], below: int
) -> list[Eviction] | None:
    """One per node of the job, or None: nothing is preempted unless that makes room for all of it.

    Victims have a priority `below` the given one.
    """
    suited = (node for node in group.nodes if node.size >= ticket.slots and not node.is_held)
    possible = filter(None, (_eviction(node, ticket, leaving, below) for node in suited if node.name not in shunned))
    evictions = nsmallest(ticket.nodes, possible, key=lambda eviction: eviction.cost)
    return evictions if len(evictions) == ticket.nodes else None
