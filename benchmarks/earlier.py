"""This tree in turns with an earlier commit, which BENCH_AGAINST names. Each has a driver process of its own."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import ray

from benchmarks.timing import ratio, steps_per_s

_ROOT = Path(__file__).parents[1]
_DRIVER = Path(__file__).with_name("earlier_driver.py")
_MODELS = {"linear": ("TFTrainer", "distribute"), "mlp": ("TFTrainer", "distribute"), "resnet": ("Auto",)}
_TURNS, _TURN_S, _STARTS = 9, 2, 3


@contextlib.contextmanager
def _driver(tree, model, way):
    """Gives what sends it a request, and returns the answer."""
    context = ray.get_runtime_context()
    words = [sys.executable, _DRIVER, context.gcs_address, model, way]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=tree, env={**os.environ, "PYTHONPATH": str(tree)}, **pipes) as process:

        def ask(request):
            print(request, file=process.stdin, flush=True)
            return float(next(line for line in process.stdout if line.startswith("answer ")).split()[1])

        yield ask


def _rates(drivers):
    """Both take the same number of steps, as a call's own cost would weigh more in the shorter turn."""
    count = round(_TURN_S * max(steps_per_s(drivers, 1, _TURN_S).values()))
    turns = [[count / ask(count) for ask in drivers.values()] for _ in range(_TURNS)]
    return dict(zip(drivers, zip(*turns)))


def _compared(trees, model, way):
    starts = {name: [] for name in trees}
    for _ in range(_STARTS):
        with contextlib.ExitStack() as stack:
            drivers = {name: stack.enter_context(_driver(tree, model, way)) for name, tree in trees.items()}
            for ask in drivers.values():
                ask("memory")  # Both have finished their imports before either is timed.
            for name, ask in drivers.items():
                starts[name].append(ask("start"))
            if len(starts[name]) == _STARTS:
                rates = _rates(drivers)
                memory = {name: ask("memory") for name, ask in drivers.items()}
    return {
        "model": model,
        "under": way,
        "steps/s": statistics.median(rates["now"]),
        "x earlier": ratio(rates["now"], rates["earlier"]),
        "seconds to start": statistics.median(starts["now"]),
        "x its seconds": ratio(starts["now"], starts["earlier"]),
        "a runner's peak, MB": memory["now"],
        "x its peak": memory["now"] / memory["earlier"],
    }


def against_a_commit(testbed):
    """BENCH_MODELS, a regular expression, picks among the models."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "tree.tar")
        subprocess.run(
            ["git", "archive", "-o", archive, os.environ.get("BENCH_AGAINST", "HEAD")], cwd=_ROOT, check=True
        )
        shutil.unpack_archive(archive, folder)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        for model in filter(re.compile(os.environ.get("BENCH_MODELS", "")).search, _MODELS):
            for way in _MODELS[model]:
                yield _compared({"now": _ROOT, "earlier": Path(folder)}, model, way)
