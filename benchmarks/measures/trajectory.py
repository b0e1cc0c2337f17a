"""What the trajectory adds to a short command. Samples with and without it take turns, so both meet the same noise."""

from collections.abc import Callable, Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure
from benchmarks.harness.timing import percentile, timed
from benchmarks.systems import COMMAND, expect
from dsec import Result

Run = Callable[[str], Result]


def _sample(run: Run) -> float:
    return timed(lambda: expect(run(COMMAND).stdout_bytes))


def _compare(measure: str, logged: Run, unlogged: Run, count: int) -> Iterator[Figure]:
    pairs = [(_sample(logged), _sample(unlogged)) for _ in range(count)]
    on, off = (percentile(samples, 50) * 1000 for samples in zip(*pairs, strict=True))
    yield Figure(measure, "dsec", (on / off - 1) * 100, "%", f"p50 {on:.2f} ms, against {off:.2f} ms; n={count:,}")


def dsec(bench: Bench) -> Iterator[Figure]:
    count = bench.size(2000, 300)
    with bench.dsec() as system:
        logged, unlogged = system.client.create(), system.client.create(trajectory=False)
        yield from _compare("Cost of the log on a command", logged.run, unlogged.run, count)
        yield from _compare("The same in a lasting shell", logged.shell().run, unlogged.shell().run, count)
        expect((len(logged.trajectory()), unlogged.trajectory()), (2 * count, []))
