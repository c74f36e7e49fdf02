"""What we are compared with. Each contender is a function that takes so many steps."""

import contextlib
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import ray

from autodist_ray.comm.tf_servers import free_address


@ray.remote(num_cpus=0)
class Worker:
    def address(self, host):
        return free_address(host)

    def join(self, addresses, rank, threads):
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(threads)
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
        )
        self.rank, self.strategy, self.steps = rank, tf.distribute.MultiWorkerMirroredStrategy(), {}

    def prepare(self, kind, workload):
        import tensorflow as tf

        iterator = iter(workload.data(self.rank))
        step = getattr(self, f"_{kind}")(workload)
        self.steps[kind] = tf.function(lambda: step(next(iterator)), autograph=False)

    def run(self, kind, count):
        for _ in range(count):
            loss = self.steps[kind]()
        loss.numpy()

    def _mirrored(self, workload):
        import tf_keras

        with self.strategy.scope():
            model, optimizer = workload.model(tf_keras), workload.make_optimizer(tf_keras.optimizers.legacy)
        return lambda batch: self.strategy.run(workload.step, (model, optimizer, batch))

    def _alone(self, workload):
        """The ceiling: our own step, with no synchronisation."""
        import keras

        model, optimizer = workload.model(keras), workload.make_optimizer(keras.optimizers)
        return lambda batch: workload.step(model, optimizer, batch)

    def _by_hand(self, workload):
        """TensorFlow's collectives called directly: rows are gathered, and the rest is reduced in one piece."""
        import tensorflow as tf
        import tf_keras

        from benchmarks.workloads import gradients

        model, optimizer = workload.model(tf_keras), workload.make_optimizer(tf_keras.optimizers.legacy)
        self.keys = first = getattr(self, "keys", 10_000) + 10

        def call(op, tensor, offset, **options):
            return op(
                input=tensor, group_size=2, group_key=777, instance_key=first + offset, ordering_token=[], **options
            )

        def step(batch):
            loss, (rows, *dense) = gradients(model, batch)
            ids, values = (
                call(tf.raw_ops.CollectiveGatherV2, x, i) for i, x in enumerate((rows.indices, rows.values / 2))
            )
            flat = call(
                tf.raw_ops.CollectiveReduceV2,
                tf.concat([tf.reshape(g, [-1]) for g in dense], 0),
                2,
                merge_op="Add",
                final_op="Div",
            )
            means = [
                tf.reshape(x, g.shape) for x, g in zip(tf.split(flat, [g.shape.num_elements() for g in dense]), dense)
            ]
            optimizer.apply_gradients(
                zip([tf.IndexedSlices(values, ids, rows.dense_shape), *means], model.trainable_weights)
            )
            return loss

        return step


class Peers:
    """Two workers with TensorFlow's default threads, and two with one each as ours have. The faster pair counts."""

    def __init__(self, hosts):
        self._pairs = []
        for threads in (0, 1):
            pair = [Worker.options(resources={f"node:{host}": 0.001}).remote() for host in hosts[:2]]
            addresses = ray.get([worker.address.remote(host) for worker, host in zip(pair, hosts)])
            ray.get([worker.join.remote(addresses, rank, threads) for rank, worker in enumerate(pair)])
            self._pairs.append(pair)

    def contenders(self, kind, workload):
        ray.get([worker.prepare.remote(kind, workload) for pair in self._pairs for worker in pair])
        return [lambda count, pair=pair: ray.get([w.run.remote(kind, count) for w in pair]) for pair in self._pairs]


@contextlib.contextmanager
def ray_train(workload, orders, replies):
    """Starts a TensorflowTrainer, and gives a contender that has its workers `fit`, through two idle Ray queues."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.tensorflow import TensorflowTrainer

    def loop():
        import tensorflow as tf
        import tf_keras

        strategy, rank = tf.distribute.MultiWorkerMirroredStrategy(), ray.train.get_context().get_world_rank()
        with strategy.scope():
            model = workload.model(tf_keras)
            model.compile(tf_keras.optimizers.legacy.SGD(0.01), "mse")
        data = strategy.distribute_datasets_from_function(lambda _: workload.data(rank))
        while steps := orders.get():
            model.fit(data, steps_per_epoch=steps, verbose=0)
            replies.put(rank)

    def run(steps):
        orders.put_nowait_batch([steps] * 2)
        return [replies.get(timeout=300) for _ in range(2 if steps else 0)]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        scaling = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
        ended = pool.submit(
            TensorflowTrainer(loop, scaling_config=scaling, run_config=RunConfig(storage_path=folder)).fit
        )
        try:
            yield run
        finally:
            run(0)
            ended.result()
