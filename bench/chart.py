"""Draw the `http` suite of a saved run.

python -m bench.chart bench/results/RUN.json > docs/performance.svg
"""

import json
import sys
from pathlib import Path

TITLES = {"spread": "New keys, spread over accounts", "hot": "New keys, one hot account", "replay": "Replays"}
WIDTH, LABELS_WIDTH, LONGEST_BAR, ROW_HEIGHT = 760, 190, 490, 20


def panel(title: str, rows: dict[str, dict], top: int) -> list[str]:
    scale = LONGEST_BAR / max(row["highest_per_second"] for row in rows.values())
    shapes = [f'<text x="10" y="{top}" font-weight="bold">{title}: correct answers per second</text>']
    for place, (name, row) in enumerate(sorted(rows.items(), key=lambda each: -each[1]["per_second"])):
        y = top + 10 + place * ROW_HEIGHT
        colour = (
            "#1f6feb" if name.startswith("onceward") else "#d0d7de" if name == "unprotected" else "#8c959f"
        )
        length = row["per_second"] * scale
        low, high = (LABELS_WIDTH + row[f"{end}_per_second"] * scale for end in ("lowest", "highest"))
        shapes += [
            f'<text x="{LABELS_WIDTH - 8}" y="{y + 12}" text-anchor="end">{name}</text>',
            f'<rect x="{LABELS_WIDTH}" y="{y}" width="{length:.0f}" height="15" fill="{colour}"/>',
            f'<path d="M{low:.0f} {y + 7.5}H{high:.0f}" stroke="#1f2328"/>',
            f'<text x="{high + 6:.0f}" y="{y + 12}">{row["per_second"]:,.0f}</text>',
        ]
    return shapes


def main(path: str) -> None:
    loads = json.loads(Path(path).read_text())["suites"]["http"]["loads"]
    shapes, top = [], 24
    for load, title in TITLES.items():
        shapes += panel(title, loads[load], top)
        top += len(loads[load]) * ROW_HEIGHT + 44
    size = f'width="{WIDTH}" height="{top - 24}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="#fff"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
