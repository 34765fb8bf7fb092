"""What a command costs before it does any work."""

import os
import subprocess
import sys
import tempfile

from harness import BOCHNER_COMMAND, WORK_DIRECTORY, get_generated_store, measure_command, print_row, run_parts

DISCARD_STDERR = {"stderr": subprocess.DEVNULL}


def _build_train_command(model, *settings):
    out = ["--out", WORK_DIRECTORY / "startup.model", "--overwrite"]
    return [*BOCHNER_COMMAND, "train", get_generated_store(200_000).root, "--model", model, *out, *settings]


def measure_commands():
    """the least seconds of five runs"""
    measure_command(*_build_train_command("lssvm"), **DISCARD_STDERR)
    for name, command in {
        "import sklearn": [sys.executable, "-c", "import sklearn"],
        "bochner --help": [*BOCHNER_COMMAND, "--help"],
        "bochner info STORE": [*BOCHNER_COMMAND, "info", get_generated_store(200_000).root],
        "bochner info MODEL": [*BOCHNER_COMMAND, "info", WORK_DIRECTORY / "startup.model"],
    }.items():
        print_row(name, min(measure_command(*command)[0] for _ in range(5)))


def measure_first_run():
    """seconds to train on 200,000 generated rows with an empty cache of compiled loops, and then again"""
    for model, settings in {"lssvm": [], "hybrid": ["--set", "epochs=1"]}.items():
        command = _build_train_command(model, *settings)
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            print_row(model, *(measure_command(*command, env=environment, **DISCARD_STDERR)[0] for _ in range(2)))


if __name__ == "__main__":
    run_parts(__doc__, measure_commands, measure_first_run)
