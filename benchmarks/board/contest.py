"""Timing one contestant on one job. As a program it runs a peer, given CASE PEER INPUT SEED ROOT."""

import json
import sys
import time
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from board.cases import CASES_BY_NAME
from board.inputs import BenchmarkInput

_MIN_TOTAL_SECONDS, _MAX_REPEATS = 0.6, 2000


def read_peak_megabytes() -> float:
    """Linux only. `getrusage` would count what the parent held."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure_timings(run, score=lambda result: None) -> dict:
    """Short jobs are repeated, and the median counts. `ended` is when the first call did."""
    times, first = [], {}
    while sum(times) < _MIN_TOTAL_SECONDS and len(times) < _MAX_REPEATS:
        result, started = None, time.perf_counter()
        result = run()
        times.append(time.perf_counter() - started)
        first = first or {"ended": time.time(), "megabytes": read_peak_megabytes()}
    return first | {"seconds": sorted(times)[(len(times) - 1) // 2], "score": score(result)}


def measure_store_peer_timings(name: str, peer: str, data: BenchmarkInput, scheduler: str | None) -> dict:
    """Like Bochner, the peer runs on the small input first."""
    prepare = CASES_BY_NAME[name].get_store_peers()[peer]
    with _connect_client(scheduler), warnings.catch_warnings(action="ignore"):
        prepare(replace(data, name="small"))()
        return {"name": peer, "seconds": measure_timings(prepare(data))["seconds"]}


def _connect_client(scheduler: str | None):
    if not scheduler:
        return nullcontext()
    from distributed import Client

    return Client(scheduler)


def measure_bochner_timings(name: str, interface: str, data: BenchmarkInput, scheduler: str | None) -> dict | None:
    """The job runs on the small input first, which loads the compiled loops. A run that compiles is repeated."""
    case = CASES_BY_NAME[name]
    with _connect_client(scheduler):
        if (warm_up := getattr(case, interface)(replace(data, name="small"))) is None:
            return None
        warm_up()
        from numba.core import event

        measure = partial(measure_timings, getattr(case, interface)(data), partial(case.score, data=data))
        with event.install_recorder("numba:compile") as compiling:
            timings = measure()
        return measure() if compiling.buffer else timings


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, peer, input_name, seed, root = sys.argv[1:]
    case, data = CASES_BY_NAME[name], BenchmarkInput(input_name, int(seed), Path(root))
    print(json.dumps(measure_timings(case.peers[peer](data), partial(case.score, data=data)), default=float))
