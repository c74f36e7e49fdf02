"""Models that people train, against PyTorch's DistributedDataParallel and tf.distribute."""

import contextlib
import importlib.util
import os
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

import keras
import ray

from autodist_ray import TFTrainer
from autodist_ray.comm.tf_servers import free_address
from autodist_ray.strategy import Auto
from autodist_ray.strategy.compression import COMPRESSIONS
from benchmarks.models import TASKS
from benchmarks.peers import Peers
from benchmarks.timing import rates_in_turns, ratio

_ALSO_SHAPED = ("mlp", "transformer")
_TURNS = 11


@ray.remote(num_cpus=0)
class TorchWorker:
    def address(self, host):
        return free_address(host)

    def join(self, address, rank, size=2):
        from benchmarks import torch_peer

        self.peer = torch_peer
        torch_peer.join(address, rank, size)

    def prepare(self, *arguments):
        self.step, size = self.peer.prepare(*arguments)
        return size

    def prepare_sharded(self, *arguments):
        self.step = self.peer.prepare_sharded(*arguments)

    def run(self, count):
        for _ in range(count):
            self.step()


class DDP:
    def __init__(self, hosts):
        self._pair = [TorchWorker.options(resources={f"node:{host}": 0.001}).remote() for host in hosts[:2]]
        address = ray.get(self._pair[0].address.remote(hosts[0]))
        ray.get([worker.join.remote(address, rank) for rank, worker in enumerate(self._pair)])

    def contender(self, task, low_rank=0):
        name, size = task.model.__name__, sum(each.numpy().size for each in task.model(keras).trainable_weights)
        arguments = [(name, task.optimizer, task.batches(rank), low_rank) for rank in range(2)]
        sizes = ray.get([worker.prepare.remote(*own) for worker, own in zip(self._pair, arguments)])
        if sizes[0] != size:
            raise RuntimeError(f"The {name} trains {size} numbers in Keras, but {sizes[0]} in PyTorch.")
        return lambda count: ray.get([worker.run.remote(count) for worker in self._pair])


def _row(name, link, rates):
    ratios = {f"x {other}": ratio(rates["ours"], theirs) for other, theirs in rates.items() if other != "ours"}
    return {"model": name, "link": link or "unshaped", "steps/s": statistics.median(rates["ours"]), **ratios}


@contextlib.contextmanager
def _ceilings(task):
    """One replica with the machine to itself, and with another at work beside it, as each of two hosts is."""
    with task.trainer(Auto(), {"num_hosts": 1}) as first, task.trainer(Auto(), {"num_hosts": 1}) as second:
        with ThreadPoolExecutor(2) as pool:
            both = lambda count: list(pool.map(lambda trainer: trainer.train(count), (first, second)))
            yield {"one replica": first.train, "two apart": both}


def real_models(testbed):
    """Without PyTorch, its column is left out. BENCH_MODELS, a regular expression, picks among the models."""
    peers, ddp = Peers(testbed.hosts), DDP(testbed.hosts) if importlib.util.find_spec("torch") else None
    for name, task in TASKS.items():
        if not re.search(os.environ.get("BENCH_MODELS", ""), name):
            continue
        others = {"DDP": ddp.contender(task)} if ddp else {}
        others["tf.distribute"] = peers.contenders("mirrored", task)
        for link in testbed.rates[: 1 + (task.model.__name__ in _ALSO_SHAPED)]:
            testbed.shape(link)
            ceilings = contextlib.nullcontext({}) if link else _ceilings(task)
            with task.trainer(Auto(), {"num_hosts": 2}) as trainer, ceilings as alone:
                rates = rates_in_turns({"ours": trainer.train, **others, **alone}, _TURNS, 0.7)
            testbed.shape(None)
            yield _row(name, link, rates)


def repeated_rows(testbed):
    """A compiled model keeps a gradient's repeated rows apart, as Keras does. A step of one's own sums them."""
    ddp = DDP(testbed.hosts) if importlib.util.find_spec("torch") else None
    scaling = {"num_hosts": 2, "use_gpu": False, "cpus_per_replica": 1}
    for name in ("recommender, Adagrad", "recommender, Adam"):
        task = TASKS[name]
        creators = task.compiled, lambda context, task=task: task.data(context.rank)
        with TFTrainer(Auto(), None, *creators, scaling_config=scaling) as ours, task.trainer(Auto(), scaling) as own:
            others = {**({"DDP": ddp.contender(task)} if ddp else {}), "a step of one's own": own.train}
            rates = rates_in_turns({"ours": ours.train, **others}, _TURNS, 0.7)
        yield _row(name, None, rates)


def low_rank(testbed):
    """Needs PyTorch and shaped links."""
    if not (testbed.can_shape and importlib.util.find_spec("torch")):
        return
    task, rank = TASKS["Transformer, Adam"], COMPRESSIONS["PowerSGDCompressor"].rank
    others = {
        "exact DDP": DDP(testbed.hosts).contender(task),
        "DDP's PowerSGD": DDP(testbed.hosts).contender(task, rank),
    }
    for run in others.values():
        run(4)  # The hook starts at the third step.
    testbed.shape("200mbit")
    with task.trainer(Auto(lossy=True), {"num_hosts": 2}) as trainer:
        rates = rates_in_turns({"ours": trainer.train, **others}, 5, 1)
    testbed.shape(None)
    yield _row("Transformer, Adam", "200mbit", rates)
