"""Logs an unexpected error without its message, in which a database may quote a row."""

import logging
import traceback

from onceward import OncewardError

log = logging.getLogger("onceward")

_CODES = ("sqlstate", "constraint_name", "sqlite_errorname", "errno")


def log_failure(what: str, error: Exception) -> None:
    facts = [type(error).__name__, *(getattr(error, name, None) for name in _CODES)]
    if isinstance(error, OncewardError):
        facts.append(error)
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s: %s\n%s", what, ", ".join(str(fact) for fact in facts if fact), frames)
