"""Collectives over real sockets, with a thread for each replica."""

import math
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray.comm import wire
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.sockets import Network
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.errors import TrainingError
from tests.support.cluster import ROOT, run_python
from tests.support.lowered import connected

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
    # A small array is sent whole in each of log n rounds, as there the messages cost more than the bytes.
    times = math.ceil(math.log2(size)) if size > 3 and length <= 5000 else 2 * (size - 1) / size
    for endpoint in endpoints:
        assert endpoint.bytes_sent <= times * 4 * length + 1000
        endpoint.close()


@settings(max_examples=15)
@given(st.integers(1, 13))
def test_small_messages_take_log_n_rounds_and_keep_the_order_of_the_ranks(size):
    def gather(collectives):
        own = [np.arange(collectives.rank)] * (collectives.rank % 3)
        return collectives.gathered_in_pairs(own), sum(collectives.endpoint._sent.values())

    with connected(size) as everyone, ThreadPoolExecutor(size) as pool:
        results, sent = zip(*pool.map(gather, everyone))
    for by_rank in results:
        assert [list(map(len, arrays)) for arrays in by_rank] == [[rank] * (rank % 3) for rank in range(size)]
    # Among five, one round to the four others is sooner done than four rounds in pairs.
    assert max(sent) == (4 if size == 5 else math.ceil(math.log2(size)))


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


# The collector's socket takes a while to make, and the second thread's is ready first.
FIRST_SENDS = """
import faulthandler, itertools, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np, zmq
from zmq.utils.garbage import gc
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.sockets import Network
from autodist_ray.comm.tcp import Endpoint

made, make, connect = itertools.count(), zmq.Context.socket, zmq.Socket.connect

def slow_socket(context, kind):
    if context is gc.context and kind == zmq.PUSH:
        time.sleep(0.1 * (next(made) + 1))
    return make(context, kind)

def slow_connect(socket, url):
    time.sleep(0.15 if url == gc.url else 0)
    return connect(socket, url)

zmq.Context.socket, zmq.Socket.connect = slow_socket, slow_connect
faulthandler.dump_traceback_later(20, exit=True)
network = Network("127.0.0.1", b"secret", 10)
endpoints = [Endpoint(network, rank, "") for rank in range(4)]

def reduce(endpoint):
    endpoint.contacts = {each.number: each.contact for each in endpoints}
    collectives = Collectives(endpoint, 4)
    return [collectives.all_reduce(np.ones(400_000), [1] * 4).wait().mean() for _ in range(3)][-1]

print(*ThreadPoolExecutor(4).map(reduce, endpoints), "with", next(made), "socket")
"""


def test_replicas_of_a_host_can_send_their_first_large_frames_at_once():
    assert run_python("-c", FIRST_SENDS, cwd=ROOT) == "1.0 1.0 1.0 1.0 with 1 socket\n"


def test_a_message_lost_with_its_connection_is_named_at_the_next_beat():
    sender, receiver = (Endpoint(NETWORKS[rank], rank, f"rank {rank}") for rank in range(2))
    with socket.create_server(("127.0.0.1", 0)) as relay:
        detour = receiver.contact._replace(url=f"tcp://127.0.0.1:{relay.getsockname()[1]}")
        sender.contacts, receiver.contacts = {1: detour}, {0: sender.contact}

        def pass_on(until):
            """Relay one connection. It ends, with the bytes undelivered, when they hold `until`."""
            near, far = (
                relay.accept()[0],
                socket.create_connection(("127.0.0.1", int(receiver.contact.url.split(":")[2]))),
            )
            with near, far:
                while ready := select.select([near, far], [], [], 2)[0]:
                    data = ready[0].recv(1 << 16)
                    if until in data:
                        return
                    (far if ready[0] is near else near).sendall(data)

        sender.send([1], wire.Tag(1), [np.frombuffer(b"doomed", np.uint8)])
        pass_on(b"doomed")
        with ThreadPoolExecutor() as pool:
            pool.submit(pass_on, b"never")
            time.sleep(0.2)
            sender.beat()
            with pytest.raises(TrainingError, match="connection from rank 0 to rank 1 was reset"):
                receiver.receive(0, wire.Tag(1))
