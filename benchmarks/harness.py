"""What the benchmarks share: arguments, timing, memory, generated stores and tables."""

import argparse
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import psutil

import bochner
from bochner.datasets.generate import generate_susy_blocks

DATA_DIRECTORY = Path(os.environ.get("BOCHNER_DATA", "data"))
WORK_DIRECTORY = Path(os.environ.get("BOCHNER_WORK", "runs/benchmarks"))
# Without the automatic encodings, ensembles and choice of kernel, which tables.py measures.
PLAIN_LSSVM = {"kernel": "rbf", "n_basis": 2048, "target_statistics": False}
PLAIN_NETWORK = {"n_members": 1, "embeddings": False}
BOCHNER_COMMAND = [sys.executable, "-m", "bochner"]


def run_parts(description: str, *parts: Callable[[], None]) -> None:
    """Run the parts named on the command line, or all of them. The name of `measure_x` is x."""
    by_name = {part.__name__.removeprefix("measure_"): part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=", ".join(by_name))
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().parts or by_name:
        print(f"\n## {name}: {by_name[name].__doc__}", flush=True)
        by_name[name]()


def time_call(function: Callable, *arguments, repeats: int = 1, **options):
    """The shortest time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = function(*arguments, **options)
        times.append(time.perf_counter() - started)
    return min(times), result


@contextmanager
def track_peak_memory(*processes: psutil.Process) -> Iterator[list[float]]:
    """Yields a list, whose one item is the peak resident megabytes of these processes and their children together."""
    peak, over = [0.0], threading.Event()

    def watch():
        while not over.wait(0.05):
            with suppress(psutil.Error):
                family = [member for p in processes for member in [p, *p.children(recursive=True)]]
                peak[0] = max(peak[0], sum(member.memory_info().rss for member in family) / 1e6)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        over.set()
        watcher.join()


def measure_command(*command, **options) -> tuple[float, float]:
    """A command's seconds, and the peak resident megabytes of all its processes together."""
    started = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL, **options)
    with track_peak_memory(psutil.Process(process.pid)) as peak:
        if process.wait():
            raise RuntimeError(f"{command} failed")
        return time.perf_counter() - started, peak[0]


def print_row(*cells) -> None:
    print(
        "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def get_generated_store(train_rows: int) -> bochner.Dataset:
    """Generated SUSY-shaped rows, with a quarter as many again held out."""
    path = WORK_DIRECTORY / f"generated-{train_rows}"
    if path.exists():
        return bochner.open_dataset(path)
    blocks = generate_susy_blocks(train_rows * 5 // 4)
    frame = pd.concat(pd.DataFrame(X).add_prefix("x").assign(label=y) for X, y, _ in blocks)
    return bochner.ingest(frame, path, target="label")


def load_scaled_arrays(data: bochner.Dataset, model):
    """The training and test rows in memory for peers, scaled as `model` scales them, with class codes."""
    encode = model.preprocessor_.build_encoder(data.schema, "float32").encode_dense
    blocks = (split.rows.collect() for split in (data.train, data.test))
    return [array for block in blocks for array in (encode(block.X), block.y)]
