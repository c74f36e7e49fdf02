"""Many starts and steps with large tensors, to find hangs. `python -m tests.support.soak STARTS STEPS`.

Every tenth start has new processes, whose replicas all make their first large sends at once. The rest reuse theirs.
"""

import contextlib
import itertools
import random
import sys
import time
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from autodist_ray import FailureConfig, TFTrainer, strategy
from tests.support.cluster import LoopbackCluster, SharedTeam
from tests.support.layouts import on_cpus

LAYOUTS = [(4, 4), (4,), (2,), (2, 1), (4, 1), (1, 1), (2, 2)]


def step(w, optimizer, x):
    optimizer.apply([w + x], [w])


def run(builder, counts, length, steps):
    creators = lambda: (tf.Variable(tf.zeros(length)), keras.optimizers.SGD(0.01)), lambda context: float(context.rank)
    options = {"scaling_config": on_cpus(*counts), "failure_config": FailureConfig(timeout_s=60)}
    with TFTrainer(builder, step, *creators, **options) as trainer:
        trainer.train(2)
        trainer.train(steps - 2)
        np.testing.assert_allclose(trainer.get_model()[0], (0.99**steps - 1) * (sum(counts) - 1) / 2, rtol=1e-3)


if __name__ == "__main__":
    import tests.conftest  # noqa: F401

    starts, steps = map(int, sys.argv[1:])
    cluster, chance, layouts, began = LoopbackCluster(), random.Random(0), itertools.cycle(LAYOUTS), time.monotonic()
    try:
        for number in range(starts):
            is_new = number % 10 == 0
            counts, builder = (
                (4, 4) if is_new else next(layouts),
                chance.choice([strategy.AllReduce, strategy.PartitionedPS]),
            )
            # Small layouts take more of the steps. Every piece of either tensor travels without a copy.
            length, count = (2_000_000, 22) if is_new else (20_000 * sum(counts), 22 if sum(counts) > 3 else 0)
            count = count or max(steps * 21 // (8 * (starts - number) + 13), 22)
            count = max(steps, 22) if number == starts - 1 else count
            with contextlib.nullcontext() if is_new else mock.patch("autodist_ray.driver.startup.Team", SharedTeam):
                run(strategy.AllReduce() if is_new else builder(), counts, length, count)
            steps -= count
            print(f"start {number + 1}: {counts}, {count} steps, {time.monotonic() - began:.0f} s so far", flush=True)
    finally:
        cluster.close()
    print(f"{starts} starts and {int(sys.argv[2]) - steps} steps, with no hang")
