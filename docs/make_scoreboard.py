"""Draws scoreboard.csv, and rewrites its summary in benchmarks.md: python docs/make_scoreboard.py"""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
INTERFACES = {"numpy": "NumPy", "store": "store", "command": "command", "cluster": "cluster"}
MIN_PEER_SECONDS, MIN_SPEEDUP, MAX_BLAS_TIME_RATIO, SCORE_TOLERANCE = 0.5, 2.0, 1.25, 1.0
SUMMARY_PATTERN = r"(?s)(?<=<!-- scoreboard -->\n).*(?=<!-- end -->)"


def load_cells():
    """Those that have a peer. A command reports no score, so it has that of the other interfaces."""
    cells = pd.read_csv(DOCS / "scoreboard.csv").dropna(subset="peer_seconds")
    scores = cells.score.fillna(cells.groupby(["job", "input"]).score.transform("min"))
    speedup = cells.peer_seconds / cells.seconds
    is_fast = (speedup >= MIN_SPEEDUP) | (cells.seconds <= MAX_BLAS_TIME_RATIO * cells.blas_seconds)
    is_less_accurate = scores < cells.peer_score - SCORE_TOLERANCE
    is_long = cells.peer_seconds > MIN_PEER_SECONDS
    return cells.assign(
        speedup=speedup, is_long=is_long, is_less_accurate=is_less_accurate, meets_goal=is_fast & ~is_less_accurate
    )


def format_summary(cells):
    def format_row(label, group):
        long = group[group.is_long]
        counts = len(group), len(long), long.meets_goal.sum(), (long.speedup < 1).sum()
        return f"| {label} | {' | '.join(map(str, counts))} | {long.speedup.median():.1f}× |"

    header = "| interface | cells | peer takes over 0.5 s | of those, meet the goal | are slower | median speed-up |"
    rows = [format_row(label, cells[cells.interface == name]) for name, label in INTERFACES.items()]
    return "\n".join(["", header, "| --- " * 6 + "|", *rows, format_row("all", cells), "", ""])


def draw_chart(cells):
    jobs = list(cells.groupby("job").speedup.median().sort_values().index)
    figure = Figure((11, 0.24 * len(jobs) + 1.2), layout="constrained")
    colors = np.select([cells.is_less_accurate, cells.meets_goal, cells.speedup < 1], ["black", "C0", "C3"], "C1")
    cells = cells.assign(color=colors, row=cells.job.map(jobs.index))
    for axes, (name, label) in zip(figure.subplots(1, 4, sharex=True, sharey=True), INTERFACES.items(), strict=True):
        own = cells[cells.interface == name]
        axes.scatter(own.speedup, own.row, 22, np.where(own.is_long, own.color, "none"), edgecolors=own.color)
        axes.axvline(1, color="gray", linewidth=1)
        axes.axvline(MIN_SPEEDUP, color="gray", linewidth=1, linestyle="--")
        axes.set(title=label, xscale="log", ylim=(-0.7, len(jobs) - 0.3))
        axes.set_xticks(ticks := [0.1, 1, 10], [f"{tick:g}×" for tick in ticks])
        axes.set_yticks(range(len(jobs)), jobs)
        axes.grid(axis="y", alpha=0.25)
    figure.supxlabel(
        "Peer's time over Bochner's, a point for each input; the dashed line is 2×.\n"
        "Blue meets the goal, red is slower, black is less "
        "accurate. Hollow: the peer takes under 0.5 s.",
        fontsize="medium",
    )
    return figure


if __name__ == "__main__":
    cells, page = load_cells(), DOCS / "benchmarks.md"
    draw_chart(cells).savefig(DOCS / "pictures" / "scoreboard.png", dpi=100)
    page.write_text(re.sub(SUMMARY_PATTERN, format_summary(cells), page.read_text("utf-8")), "utf-8")
