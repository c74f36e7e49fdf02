"""The driver's direct connection to a host: what arrives, and what is never read."""

import hmac
import time
import types

import numpy as np
import pytest

from autodist_ray.comm import line
from autodist_ray.comm.sockets import Network
from autodist_ray.errors import MessageError, TrainingError, located
from autodist_ray.protocol import frames
from tests.support.cluster import eventually

SECRET = b"secret"


@pytest.fixture
def host():
    network, heard = Network("127.0.0.1", SECRET, 5), []

    def call(method, arguments):
        heard.append(method)
        if method == "fail":
            raise located(ValueError("It failed."), "here", 1, 7)
        return arguments

    yield types.SimpleNamespace(
        address=line.serve(network, SECRET, lambda given: frames.answer(call, {}, given)), heard=heard
    )
    network.close()


@pytest.fixture
def driver(host):
    own = line.Line(host.address, SECRET)
    assert eventually(lambda: own.is_up)
    yield own
    own.close()


def ask(driver, method, *arguments):
    driver.send(frames.Writer().frames((method, arguments)))
    assert driver.socket.poll(10_000)
    return frames.read(driver.receive(), {})


def test_arrays_and_errors_arrive_as_they_were(driver):
    matrix = np.arange(60_000.0).reshape(200, 300)
    arrays = [
        matrix,
        matrix.T,
        matrix[::3, 1::2],
        matrix[:0],
        np.float32([np.inf, np.nan]),
        np.array([b"", b"\0"], object),
    ]
    has_raised, back = ask(driver, "echo", *arrays)
    assert not has_raised
    for own, sent in zip(back, arrays, strict=True):
        np.testing.assert_array_equal(own, sent, strict=True)
    has_raised, error = ask(driver, "fail")
    assert has_raised and (type(error), error.host, error.rank, error.step) == (TrainingError, "here", 1, 7)


def test_another_job_is_not_let_in(host):
    stranger = line.Line(host.address, b"another")
    stranger.send(frames.Writer().frames(("echo", ())))
    time.sleep(0.5)
    assert not stranger.is_up and not host.heard
    stranger.close()


@pytest.mark.parametrize("fault", ["altered", "sent again"])
def test_a_call_that_is_not_the_drivers_next_is_not_read_and_ends_the_connection(host, driver, fault, monkeypatch):
    sent, send = [], line._send
    monkeypatch.setattr(line, "_send", lambda *given: sent.append(given[1]) or send(*given))
    ask(driver, "echo")
    if fault == "altered":
        (signed,) = driver._calls.signed(frames.Writer().frames(("echo", ())))
        driver.socket.send(signed.replace(b"echo", b"fail"))
    else:
        driver.socket.send_multipart(sent[0])
    assert eventually(lambda: not driver.is_up)
    assert host.heard == ["echo"]


def test_a_reply_that_was_altered_is_not_read(driver):
    driver._replies._key = hmac.digest(b"another", b"", "sha256")
    with pytest.raises(MessageError, match="altered"):
        ask(driver, "echo")
