"""Rewrites the tables of types.md from the code: python docs/build_types.py"""

from pathlib import Path

from tensorkind.dtypes import ECOSYSTEMS, SCALARS
from tensorkind.reports.types import overview_rows

PAGE = Path(__file__).with_name("types.md")
MARK = "<!-- docs/build_types.py writes what follows. -->\n"


def table(title, header, *rows):
    lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
    return f"\n## {title}\n\n{''.join(lines)}"


def page():
    related = [
        [t.name, t.storage.name, t.compute.name, t.accumulator.name]
        for t in SCALARS.values()
        if t.is_integer or t.is_float
    ]
    ecosystems = [
        [f"`{name}`", each.title, *(f"`{part}`" if part is not None else "" for part in each.entries["int32"])]
        for name, each in ECOSYSTEMS.items()
    ]
    return (
        PAGE.read_text(encoding="utf-8").partition(MARK)[0]
        + MARK
        + table("Types", *overview_rows())
        + table("Storage, compute and accumulator types", ["type", "storage", "compute", "accumulator"], *related)
        + table("Ecosystems", ["name", "is", "spelling of int32", "code of int32"], *ecosystems)
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
