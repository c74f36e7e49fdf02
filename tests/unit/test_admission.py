"""What crosses our links, and whom our sockets and TensorFlow's turn away."""

import contextlib
import os
import select
import socket
import threading

import numpy as np
import psutil
import pytest

from autodist_ray.comm import tf_servers, wire
from autodist_ray.comm.sockets import Network
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.errors import TrainingError
from autodist_ray.strategy import AllReduce
from tests.support.alone import assert_as_alone, regression, rows

SECRET, WORDS, TAG = b"0123456789abcdef" * 4, b"these are the tensor's own bytes", wire.Tag(1)


def port_of(endpoint):
    return int(endpoint.contact.url.rpartition(":")[2])


@contextlib.contextmanager
def tapped(port):
    """Yields a port that leads to that one, and the pieces that have gone through it, each with its direction."""
    pieces = []

    def relay():
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        with near, far:
            while piece := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                pieces.append((source is near, piece))
                (far if source is near else near).sendall(piece)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield listener.getsockname()[1], pieces


@pytest.mark.parametrize("tls", ["0", "1"])
def test_a_capture_has_no_secret_and_opens_no_connection(monkeypatch, tls):
    monkeypatch.setenv("RAY_USE_TLS", tls)
    sender, receiver = (Endpoint(Network("127.0.0.1", SECRET, 0.5), rank, f"rank {rank}") for rank in range(2))
    with tapped(port_of(receiver)) as (port, pieces):
        sender.contacts = {1: receiver.contact._replace(url=f"tcp://127.0.0.1:{port}")}
        receiver.contacts = {0: sender.contact}
        sender.send([1], TAG, [np.frombuffer(WORDS, np.uint8)])
        assert receiver.receive(0, TAG).arrays[0].tobytes() == WORDS
    captured = b"".join(piece for _, piece in pieces)
    assert SECRET[:16] not in captured and bytes.fromhex(SECRET.decode()) not in captured
    assert (WORDS in captured) == (tls == "0")

    with socket.create_connection(("127.0.0.1", port_of(receiver))) as replay, contextlib.suppress(ConnectionError):
        for is_senders, piece in pieces:
            replay.sendall(piece) if is_senders else select.select([replay], [], [], 0.2)
        with pytest.raises(TrainingError, match="Nothing came"):
            receiver.receive(0, TAG)
    assert receiver.next_message() is None


@pytest.mark.parametrize("tls", ["0", "1"])
def test_another_jobs_secret_is_turned_away(monkeypatch, tls):
    monkeypatch.setenv("RAY_USE_TLS", tls)
    stranger, receiver = (Endpoint(Network("127.0.0.1", own, 0.5), n, "") for n, own in enumerate([b"other", SECRET]))
    stranger.contacts, receiver.contacts = {1: receiver.contact}, {0: stranger.contact}
    stranger.send([1], TAG)
    with pytest.raises(TrainingError, match="Nothing came"):
        receiver.receive(0, TAG)


def test_both_ends_of_a_link_keep_it_alive():
    sender, receiver = (Endpoint(Network("127.0.0.1", SECRET, 5), rank, "") for rank in range(2))
    sender.contacts, receiver.contacts = {1: receiver.contact}, {0: sender.contact}
    sender.send([1], TAG)
    receiver.receive(0, TAG)
    found = [each for each in psutil.Process().net_connections() if each.raddr]
    ends = [each.fd for each in found if port_of(receiver) in (each.laddr.port, each.raddr.port)]
    assert len(ends) == 2
    for descriptor in ends:
        with socket.socket(fileno=os.dup(descriptor)) as end:
            assert end.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 60


def test_a_filtered_port_admits_only_its_hosts_and_drops_those_that_came_early():
    def connect(source):
        target = "::1" if ":" in source else "127.0.0.1"
        return socket.create_connection((target, port), 0.3, (source, 0))

    with socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True) as listener:
        port = listener.getsockname()[1]
        with connect("127.0.0.77") as early, listener.accept()[0]:
            tf_servers.admit_only(f"127.0.0.1:{port}", ["10.1.2.3", "127.0.0.2", "fd00::1"])
            assert early.recv(1) == b""
        connect("127.0.0.2").close()
        for stranger in ("127.0.0.77", "127.0.0.1", "::1"):
            with pytest.raises(socket.timeout):
                connect(stranger)
        tf_servers.admit_only(f"127.0.0.1:{port}", ["fd00::1", "::1"])
        connect("::1").close()


def test_under_rays_tls_a_ring_between_hosts_takes_our_encrypted_links(threads, monkeypatch):
    def program(random):
        model = regression()
        return model.fit(*rows(), 8, verbose=0).history, model

    monkeypatch.setenv("RAY_USE_TLS", "1")
    monkeypatch.setattr("autodist_ray.driver.startup.join_servers", None)
    assert_as_alone(program, AllReduce(all_reduce_spec="RING"))
