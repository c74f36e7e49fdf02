"""Runs the hosts as threads of this process: the real driver, engine and collectives, with no Ray.

A trainer or a `distribute()` block starts in a fraction of a second here. Calls and their results are pickled, as
between processes, but modules, settings and generators are shared: what depends on shipping needs the real cluster.
"""

import contextlib
import itertools
import pickle
import random
import types
import weakref
from concurrent import futures
from unittest import mock

import numpy as np
import tensorflow as tf
from ray import cloudpickle

from autodist_ray.autotune import engine
from autodist_ray.cluster.cores import Cores
from autodist_ray.cluster.hosts import Node, choose_hosts
from autodist_ray.cluster.placement import Placement
from autodist_ray.cluster.runner import TFRunner
from autodist_ray.cluster.team import Team
from autodist_ray.compat import tf_internals
from autodist_ray.driver import chunks
from autodist_ray.errors import lost
from tests.support.cluster import HOSTS

_numbers = itertools.count()
_refs = weakref.WeakValueDictionary()


class Ref(futures.Future):
    def __init__(self):
        super().__init__()
        self.number = next(_numbers)
        _refs[self.number] = self

    def binary(self):
        return self.number

    def __reduce__(self):
        return _ref_numbered, (self.number,)


def _ref_numbered(number):
    return _refs[number]


def _put(value):
    ref = Ref()
    ref.set_result(cloudpickle.dumps(value))
    return ref


def _get(ref, timeout=None):
    return [_get(each) for each in ref] if isinstance(ref, list) else pickle.loads(ref.result(timeout))


def _wait(refs, num_returns=1, timeout=None):
    until = futures.FIRST_COMPLETED if num_returns == 1 else futures.ALL_COMPLETED
    ready = [ref for ref in refs if ref in futures.wait(refs, timeout, until).done][:num_returns]
    return ready, [ref for ref in refs if ref not in ready]


class OneDevice:
    """TensorFlow fixes its devices once for a process, so all replicas share the one that it has."""

    cpu, has_servers = "/device:CPU:0", False

    def __init__(self, host):
        pass

    def name_of(self, device):
        return self.cpu


class Runner(TFRunner):
    def _start(self, job, host_info):
        self._engine = engine.create(job, host_info)

    def cores(self):
        return Cores("this one", frozenset([0]), 0)

    def call(self, method, *args):
        with _generators_kept() if method in ("create_models", "open_data", "resume") else contextlib.nullcontext():
            return super().call(method, *args)


class Actor:
    def __init__(self):
        self._runner, self._threads = Runner(), futures.ThreadPoolExecutor(8)

    def __getattr__(self, name):
        def remote(*args):
            ref, sent = Ref(), cloudpickle.dumps(args)

            def run(kept=args):
                try:
                    given = [_get(each) if isinstance(each, Ref) else each for each in pickle.loads(sent)]
                    ref.set_result(cloudpickle.dumps(getattr(self._runner, name)(*given)))
                except BaseException as error:
                    ref.set_exception(error)

            self._threads.submit(run)
            return ref

        def remote_twice(*args):
            refs = Ref(), Ref()

            def split(both):
                for place, ref in enumerate(refs):
                    if both.exception():
                        ref.set_exception(both.exception())
                    else:
                        ref.set_result(cloudpickle.dumps(_get(both)[place]))

            remote(*args).add_done_callback(split)
            return refs

        return types.SimpleNamespace(
            remote=remote, options=lambda num_returns: types.SimpleNamespace(remote=remote_twice)
        )

    def kill(self):
        for each in self._runner._engines.values():
            each.abandon()
            each.close()
        self._threads.shutdown(wait=False)
        self._runner._thread.shutdown(wait=False)


class ThreadTeam(Team):
    def _new_runner(self, index):
        return Actor()

    def salvage(self, blamed=None):
        self.close()


_keeping = []


@contextlib.contextmanager
def _generators_kept():
    """Hosts seed the generators of their process, which here are the test's too."""
    context = tf_internals.context.context()
    now = random.getstate(), np.random.get_state(), tf_internals.global_seed(), getattr(context, "_rng", None)
    _keeping.append(_keeping[0] if _keeping else now)
    try:
        yield
    finally:
        python, numpy, seed, op_seeds = _keeping.pop()
        if not _keeping:
            random.setstate(python)
            np.random.set_state(numpy)
            tf.random.set_seed(seed)
            context._rng = op_seeds


def _nodes():
    return [Node(address, address, 4) for address in HOSTS]


def _reserve(request, *_):
    hosts = choose_hosts(request, _nodes())
    return Placement(hosts, [], is_ours=False)


@contextlib.contextmanager
def losing(when, method="train"):
    """A runner is lost at the end of each chunk for whose number `when` is true. Yields those that were run."""
    original, calls = getattr(chunks, method), []

    def chunk(*arguments):
        result = original(*arguments)
        calls.append(arguments)
        if when(len(calls)):
            raise lost("A runner died.")
        return result

    with mock.patch.object(chunks, method, chunk):
        yield calls


@contextlib.contextmanager
def in_threads():
    connection = lambda request: types.SimpleNamespace(is_local=True, close=lambda: None)
    patches = {
        "ray.put": _put,
        "ray.get": _get,
        "ray.wait": _wait,
        "ray.kill": Actor.kill,
        "autodist_ray.cluster.placement.reserve": _reserve,
        "autodist_ray.cluster.placement.nodes_in_reach": _nodes,
        "autodist_ray.driver.startup.reserve": _reserve,
        "autodist_ray.driver.startup.Team": ThreadTeam,
        "autodist_ray.driver.hosting.Connection": connection,
        "autodist_ray.driver.distribute.block_hosts.Connection": connection,
        "autodist_ray.runtime.engine.Devices": OneDevice,
        # As on a host with one replica and one core.
        "autodist_ray.compat.tf_internals.runs_in_turn": lambda: True,
        "autodist_ray.shipping.parcel.Parcel.install": lambda self: None,
        "autodist_ray.shipping.parcel.uninstall_all": lambda: None,
    }
    with contextlib.ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        yield
