"""Plain tables of figures."""


class Table:
    def __init__(self, *headings: str) -> None:
        self._rows = [list(headings)]

    def add(self, name: str, *figures: float | str) -> None:
        self._rows.append([name, *map(_cell, figures)])

    def show(self) -> None:
        widths = [max(map(len, column)) for column in zip(*self._rows, strict=True)]
        print()
        for name, *cells in self._rows:
            print(
                name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True), sep="  ", flush=True
            )


def _cell(figure: float | str) -> str:
    if isinstance(figure, str):
        return figure
    return f"{figure:,.2f}" if isinstance(figure, float) and figure < 100 else f"{figure:,.0f}"
