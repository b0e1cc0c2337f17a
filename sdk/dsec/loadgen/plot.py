"""A report as a picture. It needs the extra `plot`."""

from pathlib import Path

from dsec.loadgen.report import Report
from dsec_schemas.errors import InvalidRequest

FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Fail before a load, not after it."""
    if path.suffix.lower() not in FORMATS:
        raise InvalidRequest(f"a plot's name ends in one of {', '.join(FORMATS)}, not {path.name!r}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InvalidRequest("a plot needs matplotlib: install the extra `plot`, or `pip install matplotlib`") from None


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(8, 6), layout="constrained")
    totals, latency = picture.subplots(2, sharex=True)
    times = [point.at for point in report.timeline]
    totals.plot(times, [point.offered for point in report.timeline], "--", color="gray", label="offered")
    totals.plot(times, [point.started for point in report.timeline], label="started")
    if report.stop:
        totals.plot(times, [point.started - point.stopped for point in report.timeline], label="live")
    totals.set(ylabel="Sandboxes", title=f"{report.title.capitalize()}: {report.rate:,.0f} starts a second")
    served = [(point.at, point.latency) for point in report.timeline if point.latency]
    for name in ("p50", "p99"):
        latency.plot([at for at, _ in served], [getattr(some, name) * 1000 for _, some in served], ".-", label=name)
    latency.set(xlabel="Seconds", ylabel="Time to start (ms)")
    for panel in (totals, latency):
        panel.set_ylim(bottom=0)
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False)
    picture.savefig(path)
