"""Runs torchid and its peers on one job, each in a process of its own, and compares them."""

import importlib
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

# A contender is repeated until it has had this long, and its best time counts.
_REPEAT_SECONDS, _QUICK_SECONDS = 1.5, 0.5

HEADER = (
    "| Job | torchid | Peak memory | Peer | Time | Peak memory | Ratio | Answers agree |\n"
    "|---|--:|--:|---|--:|--:|--:|---|"
)


def close(rtol: float = 1e-4) -> Callable[[Any, Any, Any], bool]:
    """An agreement check for numbers or arrays."""
    return lambda data, ours, theirs: bool(np.allclose(ours, theirs, rtol=rtol, atol=0))


@dataclass(frozen=True)
class Job:
    """One task on one data set.

    Attributes:
        name: the row's title.
        data: makes the input; not timed.
        ours, peers: take the input and return a picklable answer. A peer imports its library itself, and is
            left out where that is not installed.
        agree: takes the input, our answer and a peer's. It returns a bool, or a text to print.
        warm_up: makes a smaller input, which each contender runs first, untimed, to import and compile.
            By default that is the input's first 300 rows.
        environment: variables that put a peer at its best.
        work: how much work a peer does, as a share of ours, where it is too slow to do the same.
    """

    name: str
    data: Callable[[], Any]
    ours: Callable[[Any], Any]
    peers: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    agree: Callable[[Any, Any, Any], bool | str] = field(default_factory=close)
    warm_up: Callable[[], Any] | None = None
    environment: dict[str, dict[str, str]] = field(default_factory=dict)
    work: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    """The best time, the most memory added to the warmed-up process with its input, and the answer."""

    seconds: float
    peak_bytes: int | None
    answer: Any


def jobs(suite: str) -> list[Job]:
    """The jobs of ``benchmarks/<suite>.py``."""
    return importlib.import_module(f"benchmarks.{suite}").JOBS


def _resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(
    suite: str, number: int, peer: str | None, data: Any, small: Any, seconds: float = _REPEAT_SECONDS
) -> Measurement | None:
    job = jobs(suite)[number]
    run = job.ours if peer is None else job.peers[peer]
    try:
        run(small)
    except ImportError:
        if peer is None:
            raise
        return None
    Path("/proc/self/clear_refs").write_text("5")  # Linux resets the peak to the current size.
    before, times = _resident("VmRSS"), []
    # Our first run on a large input also loads the compiled kernels, which the small one does not reach.
    while (sum(times) < seconds and len(times) < 200) or (peer is None and len(times) < 2):
        start = time.perf_counter()
        answer = run(data)
        times.append(time.perf_counter() - start)
    return Measurement(min(times), _resident("VmHWM") - before, answer)


def _in_this_process(environment: dict[str, str], *args: Any) -> Measurement | None:
    found = _measure(*args, _QUICK_SECONDS)
    # A process that has run other jobs reuses their memory.
    return found and replace(found, peak_bytes=None)


def _in_new_process(environment: dict[str, str], *args: Any) -> Measurement | None:
    saved = os.environ.copy()
    os.environ.update(environment)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_measure, *args).result()
    finally:
        os.environ.clear()
        os.environ.update(saved)


def duration(seconds: float) -> str:
    """A time, as the tables print it."""
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{2 if seconds < 10 else 0}f} s"


def _cells(measurement: Measurement, work: float = 1.0) -> str:
    scaled = " (scaled)" * (work != 1)
    memory = "" if measurement.peak_bytes is None else f"{measurement.peak_bytes / 1e6:,.0f} MB"
    return f"{duration(measurement.seconds / work)}{scaled} | {memory}"


def run(suite: str, number: int, one_process: bool = False) -> tuple[list[str], bool]:
    """A job's table rows, one per peer, and whether every answer agreed."""
    job = jobs(suite)[number]
    data, measure = job.data(), _in_this_process if one_process else _in_new_process
    small = data[:300] if job.warm_up is None else job.warm_up()
    ours = measure({}, suite, number, None, data, small)
    rows, agreed, start = [], True, f"| {job.name} | {_cells(ours)}"
    for peer in job.peers:
        theirs = measure(job.environment.get(peer, {}), suite, number, peer, data, small)
        if theirs is None:
            rows.append(f"{start} | {peer} | not installed | | | |")
        else:
            work = job.work.get(peer, 1.0)
            ratio = theirs.seconds / work / ours.seconds
            verdict = job.agree(data, ours.answer, theirs.answer)
            agreed &= bool(verdict)
            verdict = verdict if isinstance(verdict, str) else "yes" if verdict else "NO"
            rows.append(f"{start} | {peer} | {_cells(theirs, work)} | {ratio:,.1f}x | {verdict} |")
        start = "| | |"
    return rows or [f"{start} | | | | | |"], agreed
