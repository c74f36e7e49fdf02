"""Runs a function through the compiler, on replicas that are threads, and beside it as it is."""

import contextlib
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import tensorflow as tf

from autodist_ray.comm.by_host import ByHost
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.sockets import Network
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.partition.exchanges import Collect
from autodist_ray.compiler.partition.propagate import propagate
from autodist_ray.compiler.partition.split import Part, Role, Split, placed
from autodist_ray.compiler.sharding.ops import Cut, Stored
from autodist_ray.compiler.trace.tracer import Tracer
from autodist_ray.compiler.trace.whole import TraceSettings, WholeTracer
from autodist_ray.model.randomness import is_seed
from autodist_ray.runtime.steps.fake_exchanges import FakeExchanges
from autodist_ray.runtime.steps.lowering import Lowering, on_slices
from autodist_ray.runtime.steps.messages import Messages
from autodist_ray.runtime.sync.reach import by_hosts
from autodist_ray.runtime.sync.siblings import Siblings
from autodist_ray.runtime.sync.slice_collectives import SliceCollectives

CPU = "/device:CPU:0"


@contextlib.contextmanager
def connected(size):
    network = Network("127.0.0.1", b"secret", 20)
    endpoints = [Endpoint(network, rank, f"rank {rank}") for rank in range(size)]
    for endpoint in endpoints:
        endpoint.contacts = {each.number: each.contact for each in endpoints}
    try:
        yield [Collectives(endpoint, size) for endpoint in endpoints]
    finally:
        for endpoint in endpoints:
            endpoint.close()
        network.close()


def hosts_for(lengths):
    """The ranks of each: one a host, all on one, or two on the first. The lengths choose, so tests cover all three."""
    ranks = list(range(len(lengths)))
    singles = [[rank] for rank in ranks]
    return [singles, [ranks], [ranks[:2], *singles[2:]]][(lengths[0] + 2 * lengths[-1]) % 3]


def reach_of(collectives, hosts, siblings, devices=None):
    own = next(each for each, ranks in zip(siblings, hosts) if collectives.rank in ranks)
    return by_hosts(collectives, ByHost(collectives, hosts), hosts, CPU, own, devices)


class Compiled:
    """`arrays` are cut along their first axis into `lengths`. `open_axes` are left open in the trace.

    A result has the outputs of so many `steps`, and then the variables that they have written. With `moves_rows`,
    True or False, every variable of floats that is long enough is sharded.
    """

    def __init__(
        self, function, arrays, lengths, open_axes=(), uses_rules=True, settings=None, steps=1, moves_rows=None
    ):
        shape = lambda array: [None if axis in open_axes else size for axis, size in enumerate(array.shape)]
        types = tuple(tf.TensorSpec(shape(array), tf.constant(array).dtype) for array in arrays)
        self.whole = WholeTracer(function, Draws(0)).trace(types, settings or TraceSettings())
        self._arrays, self._is_static, self._steps = arrays, 0 not in open_axes, steps
        self._split = Split((Part(Role.ROWS),) * len(arrays), (tuple(lengths),))
        inputs, bases = placed(self.whole.step.graph.inputs, self._split.parts)
        on_gpus, uses_rules = self.whole.settings.on_gpus, uses_rules and self._split.can_use_rules
        self.propagation = propagate(self.whole.step, inputs, bases, {}, on_gpus, uses_rules, all(lengths))
        variables = self.whole.step.variables
        self._first_values = {handle: variables[handle].numpy() for handle in self.whole.step.writers()}
        size = len(lengths)
        floats = {handle: each for handle, each in variables.items() if each.dtype.is_floating and each.shape.rank}
        long_enough = {handle for handle, each in floats.items() if each.shape[0] >= size and moves_rows is not None}
        self._sharded = {handle: floats[handle].numpy() for handle in floats if handle in long_enough}
        self._moves_rows = moves_rows
        self._shown = [handle for handle in self._first_values if not is_seed(variables[handle])]

    def alone(self):
        inputs = list(map(tf.constant, self._arrays))
        outputs = [each.numpy() for _ in range(self._steps) for each in self.whole.traced(*inputs)]
        return [*outputs, *(self.whole.step.variables[handle].numpy() for handle in self._shown)]

    def on_replicas(self):
        """Each one's result."""
        (lengths,) = self._split.lengths
        shares = zip(*(np.split(array, np.cumsum(lengths)[:-1]) for array in self._arrays))
        errors = []

        def prepared(collectives):
            """With its own copy of each variable that is written."""
            collectives.endpoint.waits_in_vain = lambda: bool(errors)
            own = {handle: tf.Variable(values) for handle, values in self._first_values.items()}
            reach = reach_of(collectives, hosts, siblings)
            messages = Messages(reach, lambda *_: None, trains=True)
            messages.slices = SliceCollectives(reach, True, True)
            with mock.patch.dict(self.whole.step.variables, own):
                stored = {}
                for handle, values in self._sharded.items():
                    own[handle] = tf.Variable(values[messages.slices.own(len(values))])
                    cut = Cut(values.shape, 0, handle.number)
                    stored[id(self.whole.step.variables[handle])] = Stored(own[handle], cut, self._moves_rows)
                whole, propagation = on_slices(self.whole, self._split, self.propagation, stored, True)
                self.propagation.failures.update(propagation.failures)
                lowering = Lowering(whole, self._split, propagation, messages, self._is_static)
                return lowering, _traced(lowering), own

        def run(replica, share):
            lowering, traced, own = replica
            tensors = [tf.constant(each, spec.dtype) for each, spec in zip(share, lowering.types)]
            inputs = lowering.inputs(tensors, self._split)
            try:
                outputs = [each.numpy() for _ in range(self._steps) for each in lowering.finish(traced.run(inputs))]
            except Exception as error:
                errors.append(error)
                for each in filter(None, siblings):
                    each.close()
                raise errors[0] from None
            return [*outputs, *(own[handle].numpy() for handle in self._shown)]

        with connected(len(lengths)) as everyone, ThreadPoolExecutor(len(lengths)) as threads:
            hosts = hosts_for(lengths)
            siblings = [Siblings(own, CPU, everyone[own[0]].endpoint) if len(own) > 1 else None for own in hosts]
            by_rank = list(threads.map(run, list(map(prepared, everyone)), shares))
        for place, handle in enumerate(self._shown, -len(self._shown)):
            if handle in self._sharded:
                whole = np.concatenate([results[place] for results in by_rank])
                for results in by_rank:
                    results[place] = whole
        return by_rank

    def gathered(self):
        """The ops whose rows are made whole, but for the function's results."""
        requests = []
        rehearsal = FakeExchanges(0, len(self._split.lengths[0]))
        rehearsal.exchange = lambda given: requests.extend(given) or FakeExchanges.exchange(rehearsal, given)
        _traced(self._lowering(rehearsal))
        results = set(map(self.whole.step.producers.get, self.whole.step.graph.outputs))
        sources = (each.source for each in requests if each.how is Collect.ROWS and each.source not in results)
        return [source.name if source else "an input" for source in sources]

    def _lowering(self, exchanges):
        return Lowering(self.whole, self._split, self.propagation, exchanges, self._is_static)


def _traced(lowering):
    return Tracer("").trace(lowering.function, lowering.types, lambda *_: None)


def assert_as_alone(compiled, tolerance=1e-5):
    assert_equal_outputs(compiled.on_replicas(), compiled.alone(), tolerance)


def is_ours(error):
    """Whether the compiler has raised it, and not TensorFlow on the program itself."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return any(name.endswith(("compiler/capture.py", "partition/propagate.py")) for name in files)


def assert_equal_outputs(by_rank, expected, tolerance):
    for outputs in by_rank:
        for own, wanted in zip(outputs, expected, strict=True):
            if np.asarray(wanted).dtype.kind in "fc":
                scale = max(1.0, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
                np.testing.assert_allclose(own, wanted, rtol=tolerance, atol=tolerance * scale, strict=True)
            else:
                np.testing.assert_array_equal(own, wanted, strict=True)


def with_gradients(function, *weights):
    """It also returns the gradients of an uneven sum of its results, for its first input and its weights."""

    def differentiated(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = tf.nest.flatten(function(x, *rest))
            loss = tf.add_n(
                [0.0, *(tf.reduce_sum(tf.sin(tf.cast(each, tf.float32))) for each in results if each.dtype.is_floating)]
            )
        gradients = tape.gradient(loss, [x, *weights])
        return [*results, *(tf.convert_to_tensor(each) for each in gradients if each is not None)]

    return differentiated
