"""Who sent a request, as far as its credentials show before the application has checked them."""

CREDENTIAL_HEADERS = ("authorization", "cookie", "x-api-key")
_REMEMBERED = 4096


def line_for(*credentials: object) -> str:
    """Requests with equal lines queue as one caller. It is empty for those with no credentials at all."""
    return str(hash(credentials)) if any(credentials) else ""


class Callers:
    """What each line last turned out to be. It is a guess, which may never stand in for authentication."""

    def __init__(self) -> None:
        self._by_line: dict[str, str | None] = {}  # None for credentials that callers share
        self.likely = self._by_line.get

    def confirm(self, line: str, caller: str) -> None:
        if len(self._by_line) > _REMEMBERED:
            self._by_line.clear()
        if line and self._by_line.setdefault(line, caller) != caller:
            self._by_line[line] = None

    def doubt(self, line: str) -> None:
        if self.likely(line):
            self._by_line.pop(line, None)
