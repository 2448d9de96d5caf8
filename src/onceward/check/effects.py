"""Reads the number by which effects are counted, and waits for it to come to rest."""

import time
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import httpx

from onceward.check.body import dotted, leaves, load_json, words
from onceward.check.options import Options
from onceward.check.redact import Redactor
from onceward.check.report import CannotTell
from onceward.check.wire import Answer, Wire, same_origin, with_basic_auth

_MAX_PAGES = 100
_READ_ATTEMPTS = 5
_MAX_QUIET_PERIODS = 10
_ARRIVAL_SECONDS = 5.0
_TOTALS = (["total", "count"], ["total", "items"], ["total", "elements"], ["count"], ["total"])
_PAGE_LISTS = ("items", "data", "results")
# Where a page names its successor, and the query parameter that takes it if it is no URL.
_CURSORS = {
    "next": "cursor",
    "next_url": "cursor",
    "next_cursor": "cursor",
    "nextCursor": "cursor",
    "next_page": "page",
    "next_page_token": "page_token",
    "nextPageToken": "pageToken",
}


class Effects:
    def __init__(
        self, url: httpx.URL, caller: httpx.Headers, options: Options, wire: Wire, redactor: Redactor
    ):
        self._url = url.copy_with(fragment=None)
        self._field = [name for name in url.fragment.replace("/", ".").split(".") if name]
        # The API's credentials go to the API's own origin only.
        self._headers = caller.copy() if same_origin(url, options.url) else httpx.Headers()
        self._headers.pop("content-type", None)
        self._headers.update(with_basic_auth(options.effects_headers, url))
        self._headers.update({"Cache-Control": "no-cache"})
        self._headers.setdefault("Accept", "application/json")
        self._options, self._wire, self._redactor = options, wire, redactor
        self._lag_seconds = 0.0
        self.value = Decimal(0)  # The last reading at rest.

    def moved(
        self,
        arrived: Callable[[Decimal], bool] = lambda _: True,
        *,
        thorough: bool = False,
        patient: bool = False,
    ) -> Decimal:
        """How far the number has moved since it was last at rest.

        Waits until `arrived` holds for that distance, since effects may come late, and then until the
        number has been still for longer than any effect has been late, since a duplicate may follow.
        """
        started = time.monotonic()
        limit_seconds = self._options.patience_seconds
        if not patient:
            limit_seconds = min(limit_seconds, max(_ARRIVAL_SECONDS, 10 * self._lag_seconds))
        waited_seconds = 0.0
        while not arrived((value := self.read()) - self.value):
            if waited_seconds > limit_seconds:
                break
            time.sleep(min(0.02 + waited_seconds / 4, 0.5))
            waited_seconds = time.monotonic() - started
        else:
            # Recovery from a crash says nothing of how late effects usually are.
            self._lag_seconds = max(self._lag_seconds, 0 if patient else waited_seconds)
        quiet_seconds = max(self._options.settle_seconds * (4 if thorough else 1), 2 * self._lag_seconds)
        for _ in range(_MAX_QUIET_PERIODS):
            time.sleep(quiet_seconds)
            previous, value = value, self.read()
            if value == previous:
                distance, self.value = value - self.value, value
                return distance
        raise CannotTell(
            "the --effects count never comes to rest; count something that only this check changes"
        )

    def read(self) -> Decimal:
        url, length = self._url, 0
        for page in range(_MAX_PAGES):
            answer = self._get(url)
            document = self._select(answer)
            if (number := _as_number(document)) is not None:
                return number
            items = _items(document)
            if items is None:
                return self._only_number(document)
            if page == 0 and (total := _total(document)) is not None and total > len(items):
                return total
            length += len(items)
            following = _next_page(url, answer, document, items)
            if following is None:
                return Decimal(length)
            if not same_origin(following, self._url):
                raise CannotTell("the next page of --effects is on another host, and was not fetched")
            if following == url:
                raise CannotTell("--effects has more pages, but they cannot be followed; raise its page size")
            url = following
        raise CannotTell(f"--effects has over {_MAX_PAGES} pages; filter the list, or name a total")

    def _get(self, url: httpx.URL) -> Answer:
        for attempt in range(_READ_ATTEMPTS):
            answer = self._wire.exchange(httpx.Request("GET", url, headers=self._headers))
            if answer.status == 200:
                return answer
            if not answer.unavailable:
                break
            time.sleep(
                min(answer.retry_after_seconds or 0.05 * 2**attempt, self._options.patience_seconds / 4)
            )
        raise CannotTell(f"--effects gave {self._redactor.excerpt(str(answer))}")

    def _select(self, answer: Answer) -> Any:
        try:
            document = load_json(answer.content)
        except ValueError:
            raise CannotTell(f"--effects is not JSON: {self._redactor.excerpt(str(answer))}") from None
        try:
            for name in self._field:
                document = document[int(name) if isinstance(document, list) else name]
        except LookupError, TypeError, ValueError:
            raise CannotTell(f"the --effects answer has no field {'.'.join(self._field)}") from None
        return document

    def _only_number(self, document: Any) -> Decimal:
        numbers = {dotted(path): n for path, leaf in leaves(document) if (n := _as_number(leaf)) is not None}
        numbers.pop("id", None)
        if len(numbers) == 1:
            return numbers.popitem()[1]
        for name in ("count", "balance"):
            if name in numbers:
                return numbers[name]
        if not numbers:
            raise CannotTell("the --effects answer holds neither a number nor a single list")
        choices = self._redactor.excerpt(" or ".join(f"#{name}" for name in numbers))
        raise CannotTell(f"the --effects answer holds several numbers; end its URL with {choices}")


def _as_number(value: Any) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, int | Decimal | str):
        return None
    try:
        number = Decimal(value)
    except ArithmeticError:
        return None
    # Rounding drops the noise of a balance that the server sums in floating point.
    return Decimal(f"{number:.9f}") if number.is_finite() and number.adjusted() < 40 else None


def _items(document: Any) -> list[Any] | None:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    if len(lists) == 1 and "balance" not in document:
        return lists.popitem()[1]
    return next((lists[name] for name in _PAGE_LISTS if name in lists), None)


def _total(document: Any) -> Decimal | None:
    named = (
        {tuple(words(name)): value for name, value in document.items()} if isinstance(document, dict) else {}
    )
    return next((_as_number(named[tuple(name)]) for name in _TOTALS if tuple(name) in named), None)


def _next_page(url: httpx.URL, answer: Answer, document: Any, items: list[Any]) -> httpx.URL | None:
    try:
        if link := httpx.Response(200, headers={"link": answer.headers.get("link", "")}).links.get("next"):
            return url.join(link["url"])
        if not isinstance(document, dict) or not items or document.get("has_more") is False:
            return None
        for holder in (document, *(value for value in document.values() if isinstance(value, dict))):
            for name, parameter in _CURSORS.items():
                if (cursor := holder.get(name)) and isinstance(cursor, str | int):
                    is_url = str(cursor).startswith(("http://", "https://", "/", "?"))
                    return url.join(str(cursor)) if is_url else url.copy_set_param(parameter, cursor)
    except httpx.InvalidURL:
        raise CannotTell("the next page of --effects has no valid URL") from None
    if document.get("has_more") and isinstance(items[-1], dict) and "id" in items[-1]:
        return url.copy_set_param("starting_after", str(items[-1]["id"]))
    return None
