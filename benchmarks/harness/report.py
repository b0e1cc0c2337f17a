"""Figures, and their table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.harness.timing import percentile

BASELINE, COMMAND_LINE_BASELINE = "Docker", "Docker, CLI"


@dataclass(frozen=True)
class Figure:
    measure: str
    system: str
    value: float
    unit: str
    """More is better if it ends in "/s"; otherwise less is."""
    basis: str
    """How many samples, or under what load."""


def latency(measure: str, system: str, seconds: Sequence[float]) -> Iterator[Figure]:
    for percent in (50, 99):
        yield Figure(f"{measure}, p{percent}", system, percentile(seconds, percent) * 1000, "ms", f"n={len(seconds):,}")


def advantage(figure: Figure, figures: Sequence[Figure]) -> float | None:
    """How many times better than Docker's figure for the same measure. A command line is compared with Docker's."""
    peer = COMMAND_LINE_BASELINE if figure.system.endswith(", CLI") else BASELINE
    for other in figures:
        if (other.measure, other.system) == (figure.measure, peer) and min(other.value, figure.value) > 0:
            return figure.value / other.value if figure.unit.endswith("/s") else other.value / figure.value
    return None


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def markdown(figures: Sequence[Figure]) -> str:
    lines = [f"| Measure | System | Figure | Against {BASELINE} | Basis |", "|---|---|--:|--:|---|"]
    for measure in dict.fromkeys(figure.measure for figure in figures):
        for row, figure in enumerate(figure for figure in figures if figure.measure == measure):
            ratio = advantage(figure, figures) if figure.system not in (BASELINE, COMMAND_LINE_BASELINE) else None
            cells = [
                "" if row else measure,
                figure.system,
                f"{number(figure.value)} {figure.unit}",
                f"{number(ratio)}x" if ratio else "",
                figure.basis,
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
