"""Retries that are safe for the caller. The adapter for requests is in `onceward.client.requests`."""

from onceward.client.intent import key_of
from onceward.client.retry import Unsettled
from onceward.client.transports import AsyncRetryTransport, RetryTransport
from onceward.client.whole import with_retries
from onceward.core.errors import OutcomeUnknown

__all__ = ["AsyncRetryTransport", "OutcomeUnknown", "RetryTransport", "Unsettled", "key_of", "with_retries"]
