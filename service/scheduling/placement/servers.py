"""Which `serve` jobs give their slots up for a project's quota, or for one another. Training always comes first."""

from collections.abc import Collection, Iterable
from operator import attrgetter

from tuneyard.core.jobs.leases import Ticket


def for_quota(ticket: Ticket, lacking: int, servers: Iterable[Ticket], leaving: Collection[str]) -> list[Ticket] | None:
    """Those of its project that free the `lacking` slots, or None if they hold too few."""
    own = (each for each in servers if each.project == ticket.project and can_yield(each, ticket, leaving))
    found = sorted(own, key=lambda each: (each.job_id not in leaving, not each.has_had_turn, each.sequence))
    return found[:lacking] if len(found) >= lacking else None


def for_server(ticket: Ticket, tenants: Iterable[Ticket], leaving: Collection[str]) -> Ticket | None:
    found = [each for each in tenants if each.is_server and can_yield(each, ticket, leaving)]
    going = [each for each in found if each.job_id in leaving]
    return min(going or found, key=attrgetter("sequence"), default=None)


def can_yield(server: Ticket, ticket: Ticket, leaving: Collection[str]) -> bool:
    """Or two servers would take a slot from each other before either had answered."""
    return not ticket.is_server or server.has_had_turn or server.job_id in leaving
