"""Chooses how a route's key is held, for every adapter."""

from onceward.core.attempts import Attempts
from onceward.core.gate import Gate
from onceward.core.http import Exchange, Route
from onceward.core.protocol import Turn
from onceward.core.records import Claim
from onceward.core.runner import Runner
from onceward.core.store import Store
from onceward.hops.external import ExternalExchange, RouteLease, Unkeyed
from onceward.hops.leases import Leases
from onceward.hops.steps_route import StepsExchange, StepsRoute


def open_exchange(
    store: Store,
    runner: Runner,
    route: Route,
    scope: str,
    claim: Claim | None,
    inside: Gate | None = None,
) -> Exchange:
    """With effects in the database, `scope` may be `inside` the gate already."""
    if route.effects == "steps" and claim:
        steps = StepsRoute(Leases(store, runner, scope), claim, route.wait_s)
        return StepsExchange(route, steps, runner, keyed=True)
    if route.effects != "database":
        holder = RouteLease(Leases(store, runner, scope), route, claim) if claim else Unkeyed()
        return ExternalExchange(route, holder, runner, keyed=claim is not None)
    attempts = Attempts(store, runner, scope, store.handler_mode, gate=inside)
    return Exchange(route, Turn(attempts, claim, route.wait_s), runner, keyed=claim is not None)
