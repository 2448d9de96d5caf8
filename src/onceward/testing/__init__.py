"""Prove in an application's own tests that an endpoint survives a lost answer, a race and a crash."""

from onceward.testing.endpoints import AsyncEndpoint, Endpoint

__all__ = ["AsyncEndpoint", "Endpoint"]
