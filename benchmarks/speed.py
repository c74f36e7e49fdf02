"""Steps a second against tf.distribute, dense and sparse."""

from autodist_ray.strategy import AllReduce, Parallax, PartitionedPS
from benchmarks.peers import Peers
from benchmarks.timing import steps_per_s
from benchmarks.workloads import EMBEDDING, LINEAR, MLP


def _row(workload, link, name, rates):
    peers = {f"x {other}": rates[name] / rates[other] for other in ("peer", "by hand", "ceiling") if other in rates}
    return {
        "workload": workload,
        "link": link or "unshaped",
        "strategy": name,
        "steps/s": rates[name],
        "peer steps/s": rates["peer"],
        **peers,
    }


def dense(testbed):
    peers = Peers(testbed.hosts)
    for name, workload in (("linear regression", LINEAR), ("MLP", MLP)):
        others = {"peer": peers.contenders("mirrored", workload), "ceiling": peers.contenders("alone", workload)}
        with workload.trainer(AllReduce()) as trainer:
            yield _row(name, None, "AllReduce", steps_per_s({"AllReduce": trainer.train, **others}))
    if testbed.can_shape:
        builders = {
            "AllReduce": AllReduce(),
            "compressed": AllReduce(compressor="HorovodCompressor"),
            "PartitionedPS, staleness 1": PartitionedPS(staleness=1),
        }
        trainers = {name: MLP.trainer(builder) for name, builder in builders.items()}
        testbed.shape("1gbit")
        rates = steps_per_s(
            {**{name: trainer.train for name, trainer in trainers.items()}, "peer": others["peer"]}, 3, 5
        )
        testbed.shape(None)
        for name, trainer in trainers.items():
            trainer.shutdown()
            yield _row("MLP", "1gbit", name, rates)


def sparse(testbed):
    peers = Peers(testbed.hosts)
    for optimizer in ("SGD", "Adagrad", "Adam"):
        workload = EMBEDDING._replace(optimizer=optimizer)
        others = {"peer": peers.contenders("mirrored", workload), "by hand": peers.contenders("by_hand", workload)}
        with workload.trainer(AllReduce()) as gathered, workload.trainer(Parallax()) as sharded:
            for link in testbed.rates[: 1 if optimizer == "Adam" else 2]:
                testbed.shape(link)
                rates = steps_per_s({"AllReduce": gathered.train, "Parallax": sharded.train, **others}, 3, 0.4)
                yield from (_row(f"embedding, {optimizer}", link, name, rates) for name in ("AllReduce", "Parallax"))
            testbed.shape(None)


def table_read(testbed):
    """How much of the sparse gain needs no network: one replica of ours, against plain Keras 3 alone."""
    alone = Peers(testbed.hosts).contenders("alone", EMBEDDING)
    with EMBEDDING.trainer(AllReduce(), hosts=1) as trainer:
        for name, rate in steps_per_s(
            {"one replica of ours": trainer.train, "Keras 3, unsynchronised": alone}, 3, 0.4
        ).items():
            yield {"embedding, SGD": name, "ms a step": 1e3 / rate}
