"""What dealing and restoring cost in input work."""

import statistics
import tempfile

import keras
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import AllReduce
from benchmarks.timing import seconds


def restoring(testbed):
    """Restoring, and the step after it, on shuffled and repeated data."""
    step = lambda w, x: keras.optimizers.SGD(0.1).apply([tf.reduce_mean(x)], [w])
    data_creator = lambda: (
        tf.data.Dataset.range(640).shuffle(640).repeat().map(lambda i: tf.cast(i, tf.float32)).batch(8)
    )
    scaling = {"num_hosts": 1, "use_gpu": False}
    with tempfile.TemporaryDirectory() as folder:
        with TFTrainer(AllReduce(), step, lambda: tf.Variable(0.0), data_creator, scaling_config=scaling) as trainer:
            paths = {}
            for steps in (100, 100_000):
                trainer.train(steps - trainer.step_count)
                paths[steps] = trainer.save(folder)
            go_on = lambda path: (trainer.restore(path), trainer.train())
            rounds = [[seconds(go_on, path) for path in paths.values()] for _ in range(9)]
    for steps, own in zip(paths, zip(*rounds)):
        yield {"restored at step": f"{steps:,}", "ms to the end of the next step": 1e3 * statistics.median(own)}
