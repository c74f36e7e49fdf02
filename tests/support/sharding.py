"""Shows what replicas store, and which ops on slices their steps have."""

import contextlib
from collections import Counter
from unittest import mock

import tensorflow as tf

from autodist_ray.compiler.sharding import ops, rewrite


@contextlib.contextmanager
def noting_ops():
    """Yields how many of each there are, by name, in all the steps that are rewritten meanwhile."""
    plain, counts = rewrite.on_slices, Counter()

    def on_slices(*arguments):
        step = plain(*arguments)
        counts.update(node.op.removeprefix("Autodist") for node in step.graph.walk() if node.op in ops.ALL)
        return step

    # The way back to a plain rewrite would hide a fault.
    with mock.patch.object(rewrite, "on_slices", on_slices), mock.patch.object(rewrite.logger, "debug", _raise):
        yield counts


def _raise(*_, exc_info=None):
    if exc_info is True:
        raise


def held_by_replicas(supervisor):
    """For each replica that is a thread: the numbers in its whole copies of sharded variables, and in its slices."""
    count = lambda variables: sum(int(tf.size(variable.value())) for variable in variables)
    for runner in supervisor.run.team.runners:
        for replica in runner._runner._engines[supervisor.run.team.slot]._replicas:
            positions = replica.plan.sharded
            yield count(map(replica.variables.at, positions)), count(map(replica.variables.holder_of, positions))
