"""Lists by cursor. A cursor holds the last id of its page, so each page is one short walk along an index."""

from base64 import b64decode, urlsafe_b64encode

from onceward import InvalidRequest
from onceward.ledger.models import Account, Page, Transfer


def page_of[Listed: (Account, Transfer)](kind: str, items: list[Listed], limit: int) -> Page[Listed]:
    """`items` has one more than `limit` if there is another page."""
    if len(items) <= limit:
        return Page(items, None)
    cursor = urlsafe_b64encode(f"{kind}:{items[limit - 1].id}".encode())
    return Page(items[:limit], cursor.decode().rstrip("="))


def last_id(kind: str, cursor: str) -> str | None:
    if not cursor:
        return None
    try:
        text = b64decode(cursor + "=" * (-len(cursor) % 4), b"-_", validate=True).decode()
    except ValueError:
        text = ""
    if not text.startswith(f"{kind}:") or "\0" in text:
        raise InvalidRequest("The cursor is not one of this list's. Send the `next` of the page before.")
    return text.removeprefix(f"{kind}:")
