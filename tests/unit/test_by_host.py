"""Means over hosts of several replicas, on real sockets, with a thread for each replica and NumPy alone."""

import contextlib
import itertools
import resource
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray.comm.by_host import ByHost
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.schedule import segment
from autodist_ray.comm.sockets import Gateway, Network
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.strategy import AllReduce, GraphItem, ResourceSpec, StepCosts, VariableSpec, estimate


class Hosts:
    def __init__(self, counts):
        ranks, self.networks = itertools.count(), [Network("127.0.0.1", b"secret", 60) for _ in counts]
        self.ranks, self.endpoints = [[next(ranks) for _ in range(count)] for count in counts], []
        for network, own in zip(self.networks, self.ranks):
            gateway = Gateway(network) if len(own) > 1 else None
            self.endpoints += [Endpoint(network, rank, f"rank {rank}", gateway) for rank in own]
        contacts = {each.number: each.contact for each in self.endpoints}
        for endpoint in self.endpoints:
            endpoint.contacts = contacts
        self.means = [ByHost(Collectives(endpoint, len(contacts)), self.ranks) for endpoint in self.endpoints]

    def run(self, function):
        with ThreadPoolExecutor(len(self.means)) as pool:
            return list(pool.map(function, self.means, itertools.count()))

    def bytes_sent(self):
        return [sum(self.endpoints[rank].bytes_sent for rank in own) for own in self.ranks]

    def close(self):
        for each in (*self.endpoints, *self.networks):
            each.close()


def as_dense(ids, rows, length):
    table = np.zeros((length, *rows.shape[1:]))
    np.add.at(table, ids, rows)
    return table


@settings(max_examples=20)
@given(
    st.lists(st.lists(st.sampled_from([0, 1, 1, 7]), min_size=1, max_size=3), min_size=1, max_size=4).filter(
        lambda hosts: any(map(any, hosts))
    ),
    st.sampled_from([13, 9000]),
)
def test_every_replica_gets_the_same_means_of_several_that_are_under_way(by_host, length):
    weights, random = [weight for own in by_host for weight in own], np.random.RandomState(0)
    values = random.randn(len(weights), length, 2).astype("float32")
    ids = [random.permutation(length)[: rank * 5 % 13] for rank in range(len(weights))]

    def step(means, rank):
        works = [
            means.dense(values[rank].ravel(), weights, 1),
            means.slices([values[rank]], weights, 2),
            means.rows([ids[rank], values[rank][ids[rank]]], weights, 3),
        ]
        return [work.wait() for work in works]

    with contextlib.closing(Hosts(list(map(len, by_host)))) as hosts:
        results = hosts.run(step)
    mean = np.average(values, 0, weights)
    of_rows = np.average([as_dense(own, each[own], length) for own, each in zip(ids, values)], 0, weights)
    for rank, (dense, slices, rows) in enumerate(results):
        np.testing.assert_allclose(dense[0], mean.ravel(), atol=1e-6)
        np.testing.assert_allclose(slices[0], mean[segment(length, rank, len(weights))], atol=1e-6)
        np.testing.assert_allclose(as_dense(*rows, length), of_rows, atol=1e-6)
        np.testing.assert_equal([dense, rows], [results[0][0], results[0][2]])


@pytest.mark.parametrize("counts", [(3, 1), (2, 3, 1)])
def test_the_leftovers_make_up_for_all_rounding(counts):
    values = np.random.RandomState(0).randn(sum(counts), 20_000).astype(ml_dtypes.bfloat16)
    leftovers = np.zeros(values.shape, "float32")
    with contextlib.closing(Hosts(counts)) as hosts:
        (mean,) = hosts.run(
            lambda means, rank: means.dense(values[rank], [1] * len(values), 0, leftovers[rank]).wait()
        )[0]
    np.testing.assert_allclose(mean + leftovers.mean(0), np.float64(values).mean(0), atol=1e-6)


@pytest.mark.parametrize(("host_count", "local"), [pytest.param(64, 1, marks=pytest.mark.long), (16, 4)])
def test_64_peers_send_what_the_cost_model_says_on_sockets_that_go_with_the_hosts(host_count, local):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    length, rows = 1 << 20, 512
    flat, block = np.ones(length, "float32"), np.ones((rows, 16), "float32")

    def step(means, rank):
        works = means.dense(flat, [1] * 64, 0), means.rows([np.arange(rows) * 64 + rank, block], [1] * 64, 1)
        return [float(work.wait()[-1].sum()) for work in works]

    connections = lambda: {each.laddr + each.raddr for each in psutil.Process().net_connections() if each.raddr}
    before = connections()
    with contextlib.closing(Hosts([local] * host_count)) as hosts:
        assert hosts.run(step) == [[length, block.size]] * 64
        assert len(connections() - before) == host_count * 2 * (host_count - 1)
    variables = GraphItem([VariableSpec("w", [length], "float32"), VariableSpec("t", [10**6, 16], "float32", True)])
    nodes = [{"address": f"node{i}", "chief": not i, "cpus": list(range(local))} for i in range(host_count)]
    resources, step_costs = ResourceSpec.from_dict({"nodes": nodes}), StepCosts(rows={"t": (rows, 64 * rows)})
    predicted = estimate(AllReduce().build(variables, resources), variables, resources, step=step_costs).bytes_sent
    assert hosts.bytes_sent() == pytest.approx(list(predicted.values()), rel=0.005)
