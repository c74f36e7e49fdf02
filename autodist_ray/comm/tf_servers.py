"""The port of a TensorFlow server, which listens on all interfaces and runs any graph for anyone who can connect.

It takes neither an address nor credentials, so the kernel is told to drop what does not come from the run's hosts.
"""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
from typing import Collection, Iterable, Iterator, Union

import psutil

from autodist_ray.errors import UnsupportedError

_Address = Union[ipaddress.IPv4Address, ipaddress.IPv6Address]
# Linux's classic BPF: linux/filter.h.
_SO_ATTACH_FILTER, _IP_HEADER = 26, -0x100000
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _SKIP, _SKIP_UNLESS, _RETURN = 0x20, 0x30, 0x74, 0x05, 0x15, 0x06
_ALL_BYTES, _SOURCE_OFFSETS = 0xFFFFFFFF, {4: 12, 6: 8}


def free_address(host: str) -> str:
    """A port on this host that was free a moment ago. TensorFlow's servers cannot be given port 0."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind(("", 0))
        return f"[{host}]:{probe.getsockname()[1]}" if ":" in host else f"{host}:{probe.getsockname()[1]}"


def sources_towards(hosts: Iterable[str]) -> set[str]:
    """The addresses that this host's connections to those would come from. Nothing is sent."""
    found = set()
    for host in hosts:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            found.add(probe.getsockname()[0])
    return found


def admit_only(address: str, sources: Collection[str]) -> None:
    """For the server that this process has just started at `address`. Whoever else got in meanwhile is cut off."""
    port, admitted = int(address.rpartition(":")[2]), set(map(_parsed, sources))
    program = _filter_for(admitted)
    buffer = ctypes.create_string_buffer(program)
    option = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    try:
        listeners = [descriptor for descriptor, peer in _sockets_on(port) if peer is None]
        if not listeners:
            raise OSError("its socket was not found")
        for descriptor in listeners:
            with _borrowed(descriptor) as listener:
                listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)
    except OSError as error:
        raise UnsupportedError(
            f"TensorFlow's server at {address} cannot be closed to other hosts, which needs Linux's socket filters: "
            f"{error}. Use a strategy from autodist_ray.strategy that names neither RING nor NCCL."
        ) from None
    for descriptor, peer in _sockets_on(port):
        if peer is not None and _parsed(peer) not in admitted:
            with contextlib.suppress(OSError), _borrowed(descriptor) as stranger:  # It may have just left.
                stranger.shutdown(socket.SHUT_RDWR)


def _sockets_on(port: int) -> list[tuple[int, str | None]]:
    """Each one's file descriptor, and its peer unless it listens."""
    own = [each for each in psutil.net_connections("tcp") if each.pid == os.getpid() and each.laddr[1] == port]
    return [(each.fd, each.raddr[0] if each.raddr else None) for each in own]


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as copy:
        yield copy


def _parsed(text: str) -> _Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _filter_for(admitted: Collection[_Address]) -> bytes:
    program = []
    for version, offset in _SOURCE_OFFSETS.items():
        tests = [step for address in admitted if address.version == version for step in _accepting(address, offset)]
        program += [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_SHIFT_RIGHT, 0, 0, 4), (_SKIP_UNLESS, 1, 0, version)]
        program += [(_SKIP, 0, 0, len(tests)), *tests]
    program.append((_RETURN, 0, 0, 0))
    return b"".join(struct.pack("HBBI", *step, operand & _ALL_BYTES) for *step, operand in program)


def _accepting(address: _Address, offset: int) -> list[tuple[int, int, int, int]]:
    """Each step has its code, how many to skip if its test holds and if it fails, and its operand."""
    words, steps = struct.unpack(f"!{len(address.packed) // 4}I", address.packed), []
    for index, word in enumerate(words):
        steps += [(_LOAD_WORD, 0, 0, _IP_HEADER + offset + 4 * index)]
        steps += [(_SKIP_UNLESS, 0, 2 * (len(words) - index) - 1, word)]
    return [*steps, (_RETURN, 0, 0, _ALL_BYTES)]
