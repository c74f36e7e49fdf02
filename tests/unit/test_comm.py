"""Collectives over real sockets, with a thread for each replica."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray.comm import wire
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.tcp import Endpoint, Network
from autodist_ray.errors import TrainingError

NETWORKS = [Network("127.0.0.1", b"secret", 30) for _ in range(5)]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([0, 1, 1, 7]), min_size=1, max_size=5).filter(any), st.sampled_from([0, 1, 5000, 700_001])
)
def test_every_replica_gets_the_same_weighted_mean_for_the_fewest_bytes(weights, length):
    size = len(weights)
    endpoints = [Endpoint(NETWORKS[rank], rank, f"rank {rank}") for rank in range(size)]
    values = np.random.RandomState(0).randn(size, length).astype("float32")

    def reduce(endpoint):
        endpoint.contacts = {each.number: each.contact for each in endpoints}
        return Collectives(endpoint, size).all_reduce(values[endpoint.number], weights, 1).wait()

    with ThreadPoolExecutor(size) as pool:
        means = list(pool.map(reduce, endpoints))
    np.testing.assert_allclose(means[0], np.average(values, axis=0, weights=weights), atol=1e-6)
    assert len({mean.tobytes() for mean in means}) == 1
    for endpoint in endpoints:
        assert endpoint.bytes_sent <= 2 * (size - 1) / size * 4 * length + 1000
        endpoint.close()


@pytest.mark.parametrize("length", [2, 3_200_001])
def test_the_segments_of_a_reduce_scatter_join_into_the_mean(length):
    endpoints = [Endpoint(NETWORKS[rank], rank, f"rank {rank}") for rank in range(3)]
    values = np.random.RandomState(0).randn(3, length).astype("float32")

    def scatter(endpoint):
        endpoint.contacts = {each.number: each.contact for each in endpoints}
        return Collectives(endpoint, 3).reduce_scatter(values[endpoint.number], [1, 0, 3]).wait()

    with ThreadPoolExecutor(3) as pool:
        segments = list(pool.map(scatter, endpoints))
    np.testing.assert_allclose(np.concatenate(segments), (values[0] + 3 * values[2]) / 4, atol=1e-6)
    for endpoint in endpoints:
        endpoint.close()


@pytest.mark.parametrize("password", [None, b"guess"])
def test_a_peer_without_the_secret_is_turned_away_and_the_wait_ends(password):
    endpoint = Endpoint(Network("127.0.0.1", b"secret", timeout_s=0.5), 0, "rank 0")
    endpoint.contacts = {1: endpoint.contact._replace(name="rank 1 on elsewhere")}
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.linger = 0
        if password:
            stranger.plain_username, stranger.plain_password = b"autodist_ray", password
        stranger.connect(endpoint.contact.url)
        stranger.send_multipart(wire.encode(wire.Message(1, wire.Tag(1), [])))
        with pytest.raises(TrainingError, match="Nothing came from rank 1 on elsewhere"):
            endpoint.receive(1, wire.Tag(1))
