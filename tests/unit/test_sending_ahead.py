"""The driver cuts a chunk once for all hosts, and sends it while the one before it runs."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray.data.batch import Sharding
from autodist_ray.driver.distribute import remote_step
from autodist_ray.driver.distribute.input import epoch_iterator
from autodist_ray.driver.distribute.input.sharing import shares_by_host
from autodist_ray.payload.batches import TensorBatch
from autodist_ray.payload.shares import Deal
from autodist_ray.runtime.data.inbox import Inbox
from autodist_ray.runtime.data.shares import ReplicaShares
from tests.support.alone import assert_as_alone, regression, rows
from tests.support.threads import losing


def dealt(batches, ranks):
    size = sum(map(len, ranks))
    deals = [Deal(Sharding(0, batch.split(size, 2), batch.rows)) for batch in batches]
    return shares_by_host(ranks, batches, deals, {})


@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 7]), st.integers(0, 1)), min_size=1),
    st.lists(st.integers(1, 2), min_size=1, max_size=3),
)
def test_the_replicas_parts_join_into_the_batches(shapes, counts):
    random, ends = np.random.RandomState(0), np.cumsum(counts).tolist()
    arrays = [
        (random.rand(rows, width), random.randint(9, size=rows).astype("S").astype(object)) for rows, width in shapes
    ]
    ranks = [list(range(start, end)) for start, end in zip([0, *ends], ends)]
    by_host = dealt(list(map(TensorBatch, arrays)), ranks)
    collectives = [mock.Mock(rank=rank, size=ends[-1]) for rank in range(ends[-1])]
    sources = [
        ReplicaShares(shares, collectives[rank], (), None, None) for shares, own in zip(by_host, ranks) for rank in own
    ]
    for whole in arrays:
        parts = [source.next(False).flat for source in sources]
        for column, pieces in zip(whole, zip(*parts)):
            # One row is given to all.
            np.testing.assert_array_equal(pieces[-1] if len(column) == 1 else np.concatenate(pieces), column)
    assert all(source.next(False) is None for source in sources)


def test_the_drivers_work_for_a_step_does_not_grow_with_the_hosts():
    batches = [TensorBatch((np.ones((64, 3)), np.ones(64))) for _ in range(50)]
    with mock.patch.object(TensorBatch, "part") as part:
        by_host = dealt(batches, [[rank] for rank in range(64)])
    assert not part.called and [len(shares.stacks[rank]) for rank, shares in enumerate(by_host)] == [1] * 64


@pytest.mark.parametrize("lost_in", [0, pytest.param(3, marks=pytest.mark.long)])
def test_large_batches_are_on_the_hosts_before_their_chunk_is_called(threads, monkeypatch, lost_in):
    def program(random):
        model = regression()
        data = tf.data.Dataset.from_tensor_slices(rows(60)).batch(6)
        return model.fit(data, shuffle=False, verbose=0).history, model

    monkeypatch.setattr(remote_step, "_STORED_FROM_BYTES", 0)
    monkeypatch.setattr(epoch_iterator, "_MAX_CHUNK_BYTES", 0)
    expected, taken, expect, take = set(), [], Inbox.expect, Inbox.take
    monkeypatch.setattr(Inbox, "expect", lambda own, ref: expected.add(ref.binary()) or expect(own, ref))
    monkeypatch.setattr(Inbox, "take", lambda own, stored: taken.append(stored.ref.binary()) or take(own, stored))
    with losing(lambda number: number == lost_in):
        assert_as_alone(program)
    # Of ten chunks on two hosts, the first is not read ahead, and the next two may be read before the hosts have
    # started.
    assert len(expected.intersection(taken)) >= (8 if lost_in else 14)
