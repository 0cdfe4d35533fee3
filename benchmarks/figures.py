"""The one file of measured figures, docs/figures.csv. It has a row for each run of each library."""

import collections
import csv
import statistics
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).parent.parent / "docs/figures.csv"


class Figure(NamedTuple):
    device: str
    suite: str  # "cases", "sweep" or "model"
    op: str
    case: str
    column: str  # a library or "floor", in milliseconds, or "memory"
    value: float


def read() -> list[Figure]:
    _, *rows = csv.reader(FILE.read_text().splitlines())
    return [Figure._make([*names, float(value)]) for *names, value in rows]


def write(new: list[Figure]) -> None:
    """These runs take the place of all earlier ones of the same things."""
    replaced = {figure[:-1] for figure in new}
    figures = [figure for figure in read() if figure[:-1] not in replaced] + new
    with FILE.open("w", newline="") as stream:
        rows = ([*figure[:-1], f"{figure.value:.4g}"] for figure in figures)
        csv.writer(stream, lineterminator="\n").writerows([Figure._fields, *rows])


def medians(device: str, suite: str) -> dict[tuple[str, str], dict[str, float]]:
    """For each op and case, the median of each column's runs."""
    runs: dict = collections.defaultdict(lambda: collections.defaultdict(list))
    for figure in read():
        if figure[:2] == (device, suite):
            runs[figure.op, figure.case][figure.column].append(figure.value)
    return {key: {column: statistics.median(x) for column, x in columns.items()} for key, columns in runs.items()}
