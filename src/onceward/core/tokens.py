"""Precondition tokens and entity tags: an HMAC over the resources' ids and versions. Never stored."""

import hmac
import re
from base64 import urlsafe_b64encode
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from onceward.core.errors import InvalidRequest, PreconditionFailed, PreconditionRequired, SetupError
from onceward.core.fingerprint import fingerprint_payload
from onceward.core.keys import check_name, unquote

Versions = Mapping[Any, Any]

_TOKEN_BYTES = 24
_ENTITY_TAG_PURPOSE = None  # no token's purpose can equal it
# RFC 9110 sections 8.8.3 and 5.6.1: a list may have empty members, and a tag may hold commas.
_ENTITY_TAG = re.compile(r'(W/)?("[!#-~\x80-\xff]*+")')
_TAG_LIST = re.compile(rf"[ \t,]*+(?:{_ENTITY_TAG.pattern}[ \t]*+(?:,[ \t,]*+|\Z))*+")


def check_secrets(secret: str | bytes | Sequence[str | bytes]) -> list[bytes]:
    given = [secret] if isinstance(secret, str | bytes) else list(secret)
    if not given or not all(isinstance(each, str | bytes) and each for each in given):
        raise SetupError(
            "secret must be a non-empty string or bytes, or a list of them with the newest first."
        )
    return [each.encode() if isinstance(each, str) else each for each in given]


class Preconditions:
    """Makes and checks tokens and entity tags. It signs with the first secret, and accepts any."""

    def __init__(self, secrets: Sequence[bytes]) -> None:
        self._secrets = secrets

    def token(self, versions: Versions, *, scope: Any, purpose: str) -> str:
        """A token that holds while every resource in `versions`, a mapping of id to version, is unchanged."""
        return _sign(self._secrets[0], _message(versions, scope, _check_purpose(purpose)))

    def check_token(self, token: str | None, versions: Versions, *, scope: Any, purpose: str) -> None:
        """`token` may be bare or quoted. Read `versions` under a lock, in the transaction that writes."""
        message = _message(versions, scope, _check_purpose(purpose))
        if token is None:
            raise PreconditionRequired("This request needs a precondition token. Fetch one and send it.")
        if not self._accepts([unquote(token) or ""], message):
            raise PreconditionFailed(
                "The token is stale, or was made for something else. This does not show whether an earlier "
                "attempt succeeded: read the current state before you fetch a new token."
            )

    def etag(self, resource: Any, version: Any, *, scope: Any) -> str:
        """A strong entity tag, with its quotes."""
        return f'"{_sign(self._secrets[0], _message({resource: version}, scope, _ENTITY_TAG_PURPOSE))}"'

    def check_etag(
        self, if_match: str | None, resource: Any, version: Any, *, scope: Any, required: bool = True
    ) -> None:
        """Evaluate an `If-Match` value. `version` is None when the resource does not exist."""
        if if_match is None:
            if required:
                raise PreconditionRequired("Send If-Match with the ETag that a GET of this resource gives.")
            return
        if if_match.strip(" \t") == "*":
            matched = version is not None
        elif not _TAG_LIST.fullmatch(if_match):
            raise PreconditionFailed("If-Match is malformed. Send the ETag as it was given, quotes included.")
        else:
            strong = [tag[1:-1] for weak, tag in _ENTITY_TAG.findall(if_match) if not weak]
            matched = version is not None and self._accepts(
                strong, _message({resource: version}, scope, _ENTITY_TAG_PURPOSE)
            )
        if not matched:
            raise PreconditionFailed(
                "If-Match holds no strong ETag of the resource as it is now. GET it again, and decide anew."
            )

    def _accepts(self, offered: Sequence[str], message: bytes) -> bool:
        valid = [_sign(secret, message).encode() for secret in self._secrets]
        return any(hmac.compare_digest(each.encode(), right) for each in offered for right in valid)


def _check_purpose(purpose: str) -> str:
    if not isinstance(purpose, str) or not purpose:
        raise SetupError('A token needs a purpose: a name for what it permits, such as "transfer".')
    return purpose


def _message(versions: Versions, scope: Any, purpose: str | None) -> bytes:
    # An id read from a URL is text, and the same id read from a row may not be.
    named = {str(id) if isinstance(id, int | UUID) else id: version for id, version in versions.items()}
    if not named or len(named) != len(versions) or None in named.values():
        raise SetupError("A precondition needs at least one resource, each with its own id and a version.")
    try:
        return fingerprint_payload((check_name("scope", scope), purpose, named))
    except InvalidRequest as error:
        raise SetupError(f"A resource's id or version is not plain data. {error}") from None


def _sign(secret: bytes, message: bytes) -> str:
    return urlsafe_b64encode(hmac.digest(secret, message, "sha256")[:_TOKEN_BYTES]).decode()
