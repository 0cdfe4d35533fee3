"""Make the tables of docs/benchmarks.md, and the charts, from docs/figures.csv."""

import re

import matplotlib.pyplot as plt

from benchmarks.cases import CASES
from benchmarks.figures import FILE, medians

PAGE = FILE.with_name("benchmarks.md")
HEADLINE = SWEEP = "NVIDIA H100 80GB HBM3"  # the charts' devices
BARS = {"jaxlin": "#1f6feb", "jla": "#8c959f", "fla": "#8c959f", "floor": "#d0d7de"}


def table(device: str, suite: str, op: str) -> str:
    rows = {key: row for key, row in medians(device, suite).items() if key[0] == op}
    columns = [name for name in (*BARS, "memory") if any(name in row for row in rows.values())]
    lines = [[device, "B x T x H x K", *columns], ["---"] * (2 + len(columns))]
    for name in (name for name in CASES.get(op, [case for _, case in rows]) if (op, name) in rows):
        row = rows[op, name]
        sizes = str(CASES[op][name]).split()[0].replace("x", " x ") if op in CASES else "4 x 4096 x 32 x 64"
        lines.append([f"`{name}`", sizes, *(f"{row[x]:.3g}" if x in row else "" for x in columns)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page() -> str:
    """With a fresh table under each comment of the form `device; suite; op`."""
    return re.sub(r"(<!-- (.*) -->\n\n)(\|.*\n)*", lambda m: m[1] + table(*m[2].split("; ")), PAGE.read_text())


def speed() -> None:
    figure, axes = plt.subplots(1, len(CASES), figsize=(10, 2.8), layout="constrained")
    for ax, op in zip(axes, CASES, strict=True):
        row = medians(HEADLINE, "cases")[op, "train"]
        times = {name: row[name] for name in BARS if name in row}
        ax.bar_label(ax.bar(list(times), list(times.values()), color=[BARS[name] for name in times]), fmt="%.2f")
        ax.set(title=op, yticks=[], ylim=(0, 1.15 * max(times.values())))
        ax.spines[["left", "right", "top"]].set_visible(False)
    figure.suptitle(f"Milliseconds, forward and backward: {HEADLINE}, bfloat16, B=8 T=4096 H=32 K=V=64")
    figure.savefig(FILE.with_name("speed.svg"), metadata={"Date": None})


def sweep() -> None:
    figure, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for op in CASES:
        rows = [row for (each, _), row in medians(SWEEP, "sweep").items() if each == op and {"jla", "fla"} & set(row)]
        leads = [min(row[peer] for peer in ("jla", "fla") if peer in row) / row["jaxlin"] for row in rows]
        ax.scatter([row["jaxlin"] for row in rows], leads, s=16, label=op)
    ax.axhline(1, color="black", linewidth=1)
    ax.set(xscale="log", yscale="log", xlabel="jaxlin's milliseconds", ylabel="the faster peer's time over jaxlin's")
    ax.legend(title=SWEEP)
    figure.savefig(FILE.with_name("sweep.svg"), metadata={"Date": None})


if __name__ == "__main__":
    PAGE.write_text(page())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxlin"})
    speed()
    sweep()
