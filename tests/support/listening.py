"""Every port that a run's processes listen on, and what a host outside the run meets there."""

import os
import socket

import psutil
import ray
import zmq

OUTSIDER = "127.0.0.77"


def _own_ports(runner):
    """All but the one on which Ray reaches each of its workers."""
    port = ray._private.state.actors(ray.get_runtime_context().get_actor_id())["Address"]["Port"]
    found = [each for each in psutil.net_connections() if each.pid == os.getpid()]
    return [tuple(each.laddr) for each in found if each.status == "LISTEN" and each.laddr.port != port]


def assert_closed_to_outsiders(team):
    """Returns how many of TensorFlow's servers there are."""
    servers = 0
    for host, runner in zip(team.hosts, team.runners):
        for address, port in ray.get(runner.__ray_call__.remote(_own_ports)):
            if address in ("0.0.0.0", "::"):
                servers += 1
                socket.create_connection((host.node.address, port), 10).close()
                assert not _connects(host.node.address, port)
            else:
                assert address.endswith(host.node.address)
                assert _is_refused(host.node.address, port)
    return servers


def _connects(address, port):
    try:
        socket.create_connection((address, port), 0.5, (OUTSIDER, 0)).close()
    except socket.timeout:
        return False
    return True


def _is_refused(address, port):
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.linger, stranger.plain_username, stranger.plain_password = 0, b"autodist_ray", b"guess"
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
            stranger.connect(f"tcp://{OUTSIDER}:0;{address}:{port}")
            is_refused = bool(monitor.poll(10_000))
            stranger.disable_monitor()
    return is_refused
