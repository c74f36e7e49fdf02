"""The pure parts of `distribute()`: sharing a batch, stopping at one step, and shortening an error."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import cloudpickle

from autodist_ray.common import tracebacks
from autodist_ray.model import sending
from autodist_ray.payload.batches import BlockRows, Slice, TensorBatch
from autodist_ray.runtime.gate import Gate

seeded = settings(derandomize=True, max_examples=60, deadline=None)


@seeded
@given(st.integers(1, 40), st.integers(1, 9))
def test_the_shares_of_a_batch_are_its_rows_in_order(count, size):
    ids = np.arange(count)
    batch = TensorBatch(
        ({"id": tf.constant(ids), "twice": tf.ragged.constant([[i] * (i % 3) for i in ids], tf.int64)}, None)
    )
    shares = [batch.share(rank, size) for rank in range(size)]
    loaded = [share.load()[0] for share in shares if share]
    assert shares[0] and [i for each in loaded for i in each["id"].numpy()] == list(ids)
    assert [row for each in loaded for row in each["twice"].to_list()] == [[i] * (i % 3) for i in ids]
    lengths = [share.rows if share else 0 for share in shares]
    assert max(lengths) - min(lengths) <= 1


@seeded
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=5), st.integers(1, 9))
def test_the_shares_of_blocks_are_their_rows_in_order(spans, size):
    listed = lambda batch: [(each.block, row) for each in batch.slices for row in range(each.start, each.stop)]
    batch = BlockRows([Slice(block, start, start + length) for block, (start, length) in enumerate(spans)], None)
    shares = filter(None, (batch.share(rank, size) for rank in range(size)))
    assert [row for share in shares for row in listed(share)] == listed(batch)


@seeded
@given(st.lists(st.integers(0, 5), min_size=1, max_size=4))
def test_replicas_that_are_held_at_different_steps_stop_at_the_same(begun):
    gates = [Gate() for _ in begun]

    def run(gate, most):
        while gate.done < most and gate.passes():
            gate.done += 1

    for gate, steps in zip(gates, begun):
        run(gate, steps)
    limit = max(gate.hold() for gate in gates)
    for gate in gates:
        gate.release(limit)
        run(gate, 100)
    assert {gate.done for gate in gates} == {max(begun)}


FACTOR = 1


def factor():
    return FACTOR


def test_sending_takes_a_modules_state_and_leaves_other_threads_pickles_alone(monkeypatch):
    meanwhile = []

    class Witness:
        def __reduce__(self):
            meanwhile.append(ThreadPoolExecutor(1).submit(cloudpickle.dumps, factor).result())
            return int, ()

    with monkeypatch.context() as patch:
        patch.setitem(globals(), "FACTOR", 7)
        sent = sending.send([Witness(), factor])[0]
    assert sent()[1]() == 7
    assert meanwhile == [cloudpickle.dumps(factor)]


def test_an_error_keeps_the_users_frames_and_its_cause():
    def users_function():
        try:
            tf.constant([1.0]) + tf.constant([[1, 2]])
        except Exception as error:
            raise KeyError("outer") from error

    try:
        users_function()
    except KeyError as error:
        text = tracebacks.summary(error)
    assert text.startswith("KeyError: 'outer'") and "Caused by InvalidArgumentError" in text
    assert "in users_function" in text and "site-packages" not in text
