"""Trains with the tree that PYTHONPATH names. Each line of input is `start`, `memory` or a number of steps."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import keras
import numpy as np
import ray
import tensorflow as tf

import autodist_ray
from autodist_ray.strategy import AllReduce, Auto
from benchmarks import workloads
from benchmarks.models import TASKS


def started(stack, name, way):
    """What takes steps."""
    if way == "Auto":
        task = next(each for each in TASKS.values() if each.model.__name__ == name)
        return stack.enter_context(task.trainer(Auto(), {"num_hosts": 2})).train
    workload = getattr(workloads, name.upper())
    if way == "TFTrainer":
        return stack.enter_context(workload.trainer(AllReduce(), compiled=True)).train
    model = workload.model(keras)
    model.compile(workload.make_optimizer(keras.optimizers), "mse")
    batches = workload.data(0).take(50).as_numpy_iterator()
    arrays = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
    data = tf.data.Dataset.from_tensor_slices(arrays).batch(2 * workloads.BATCH).cache().repeat()
    stack.enter_context(autodist_ray.distribute(AllReduce(), scaling_config={"num_hosts": 2, "use_gpu": False}))
    return lambda steps: model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)


def peak_mb():
    job = ray.get_runtime_context().get_job_id()
    pids = [
        each["Pid"]
        for each in ray._private.state.actors().values()
        if each["JobID"] == job and each["State"] == "ALIVE"
    ]
    peaks = (int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in pids)
    return max(peaks, default=0) / 1e3


def serve(address, model, way):
    environment = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}}
    options = {"logging_level": "ERROR", "log_to_driver": False, "_node_ip_address": address.rpartition(":")[0]}
    ray.init(address, runtime_env=environment, **options)
    with contextlib.ExitStack() as stack:
        for request in map(str.strip, sys.stdin):
            start = time.perf_counter()
            if request == "start":
                train = started(stack, model, way)
            if request != "memory":
                train(1 if request == "start" else int(request))
            print("answer", peak_mb() if request == "memory" else time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
