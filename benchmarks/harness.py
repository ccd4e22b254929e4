"""Times whole processes beside their peers, and sets the results against their targets.

An area is a module `benchmarks/<area>.py` with a function `run(bench: Bench) -> None`. It runs in
a folder of its own, with a new `HPCTOOL_HOME`, and cannot reach a real cluster.
"""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.support import commands
from tests.support.cluster import Cluster

#: A command's words, or a function that prepares one run and returns them.
Command = Sequence[str | Path] | Callable[[], Sequence[str | Path]]
Variables = Mapping[str, str | None] | None


class Timing(NamedTuple):
    median_s: float
    peak_rss_mib: float


class Row(NamedTuple):
    area: str
    what: str
    ours: str
    beside: str = ""
    ratio: str = ""
    target: str = ""
    verdict: str = ""


class Bench:
    def __init__(self, root: Path, runs: int) -> None:
        self.rows: list[Row] = []
        self.runs = runs
        #: The current area's folder, which is also the working folder.
        self.folder = root
        self._root = root
        self._area = ""
        self._clusters: list[Cluster] = []
        commands.isolate(root)
        self._isolated = dict(os.environ)

    def cluster(self, layout: str | Path = "default", accounting: bool = False) -> Cluster:
        """Start a sandbox and point this process at it. `layout` may be a layout file's text."""
        home = self.folder / f"sandbox-{len(self._clusters)}"
        self._clusters.append(Cluster(home, layout, accounting))
        os.environ.update(self._clusters[-1].env)
        return self._clusters[-1]

    def time(
        self, named: Mapping[str, Command], *, runs: int | None = None, env: Variables = None
    ) -> dict[str, Timing]:
        """Run the commands in turn, so that a busy moment slows all of them. Each must exit 0.

        A first run of each, which is not timed, warms the caches and gives the peak memory.
        """
        peaks = {name: self.peak_rss_mib(command, env=env) for name, command in named.items()}
        seconds: dict[str, list[float]] = {name: [] for name in named}
        order = list(named)
        for _ in range(runs or self.runs):
            for name in order:
                seconds[name].append(_seconds(_words(named[name]), env))
            order.append(order.pop(0))
        return {
            name: Timing(statistics.median(times), peaks[name]) for name, times in seconds.items()
        }

    def compare(
        self,
        what: str,
        ours: Command,
        peers: Mapping[str, Command],
        *,
        at_most: float | Mapping[str, float] | None = None,
        runs: int | None = None,
        env: Variables = None,
    ) -> dict[str, Timing]:
        """A row for each peer. `at_most` is the target ratio for all, or for some by name."""
        timings = self.time({"hpctool": ours, **peers}, runs=runs, env=env)
        own = timings["hpctool"]
        for name in peers:
            target = at_most.get(name) if isinstance(at_most, Mapping) else at_most
            ratio = own.median_s / timings[name].median_s
            shown = (_timing(own), f"{name}: {_timing(timings[name])}", f"{ratio:.2f}")
            self._add(what, *shown, *_judged(ratio, "", target, None))
        return timings

    def ratio(
        self,
        what: str,
        ours: float,
        peer: str,
        theirs: float,
        unit: str,
        *,
        at_most: float | None = None,
    ) -> None:
        """A row for two figures that the area measured itself."""
        shown = (_figure(ours, unit), f"{peer}: {_figure(theirs, unit)}", f"{ours / theirs:.2f}")
        self._add(what, *shown, *_judged(ours / theirs, "", at_most, None))

    def figure(
        self,
        what: str,
        value: float,
        unit: str,
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """A row for one figure, with its target in the same unit."""
        self._add(what, _figure(value, unit), "", "", *_judged(value, unit, at_most, at_least))

    def not_measured(self, what: str, why: str) -> None:
        self._add(what, why, "", "", "", "not measured")

    def peak_rss_mib(self, command: Command, *, env: Variables = None) -> float:
        """Of the largest process. Through GNU time, since a child of ours starts at our size."""
        report = self.folder / ".peak-rss"
        commands.run("time", "-f", "%M", "-o", report, *_words(command), env=env, timeout=None)
        return int(report.read_text().split()[-1]) / 1024

    def files_opened(self, command: Command, *, env: Variables = None) -> int:
        """Successful opens, children's included. On a shared file system these are the cost."""
        report = self.folder / ".opens"
        tracing = ("strace", "-f", "-qq", "-z", "-e", "signal=none", "-e", "trace=/^open")
        commands.run(*tracing, "-o", report, *_words(command), env=env)
        return sum(b"open" in line for line in report.read_bytes().splitlines())

    def run_area(self, name: str, run: Callable[["Bench"], None]) -> None:
        self._area, self.folder = name, self._root / name
        self.folder.mkdir()
        os.environ.clear()
        os.environ.update(self._isolated, **commands.private_places(self.folder))
        os.chdir(self.folder)
        try:
            run(self)
        finally:
            while self._clusters:
                self._clusters.pop().down()

    def markdown(self) -> str:
        header = Row("Area", "What", "hpctool", "Beside", "Ratio", "Target", "Result")
        rows = [header, ["---"] * len(header), *self.rows]
        return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in row)} |" for row in rows)

    def _add(self, *cells: str) -> None:
        self.rows.append(Row(self._area, *cells))


def _words(command: Command) -> list[str]:
    return [str(word) for word in (command() if callable(command) else command)]


def _seconds(words: list[str], env: Variables) -> float:
    variables = commands.overlaid(env)
    start = time.perf_counter()
    # No timeout: with one, Python polls for the exit, and its naps would be counted.
    done = subprocess.run(words, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    elapsed = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(f"{words} exited {done.returncode}: {done.stderr.decode()}")
    return elapsed


def _judged(
    value: float, unit: str, at_most: float | None, at_least: float | None
) -> tuple[str, str]:
    if at_most is not None:
        return f"<= {_figure(at_most, unit)}", "met" if value <= at_most else "missed"
    if at_least is not None:
        return f">= {_figure(at_least, unit)}", "met" if value >= at_least else "missed"
    return "", ""


def _figure(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {unit}".rstrip()


def _timing(timing: Timing) -> str:
    return f"{_figure(timing.median_s * 1000, 'ms')}, {timing.peak_rss_mib:.0f} MiB"
