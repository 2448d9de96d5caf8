"""Adapters for web frameworks, and the pieces for a server that drives `once.run` itself."""

from onceward.core.fingerprint import fingerprint_request
from onceward.core.http import HTTP_OPERATION, REPLAYED, problem_answer
from onceward.core.keys import parse_key
from onceward.core.signals import COUNTERS, GAUGES

__all__ = [
    "COUNTERS",
    "GAUGES",
    "HTTP_OPERATION",
    "REPLAYED",
    "fingerprint_request",
    "parse_key",
    "problem_answer",
]
