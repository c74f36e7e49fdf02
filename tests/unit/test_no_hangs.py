"""Collectives come in one order, a deadlock is reported at once, and a fork has the script's own signal handlers."""

import multiprocessing
import os
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray import FailureConfig, TFTrainer, all_reduce
from autodist_ray.comm.deadlocks import Stall, Waits, deadlocked
from autodist_ray.driver import interrupts
from autodist_ray.errors import TrainingError
from autodist_ray.strategy import PS, AllReduce
from tests.support.alone import assert_as_alone, block, regression, rows
from tests.support.layouts import on_cpus

IMPATIENT = FailureConfig(0, timeout_s=20)


class Unrolled(keras.Layer):
    """A loop that reads weights and sums over the batch, beside a sum that does not depend on the loop."""

    def build(self, shape):
        self.kernel = self.add_weight((3, 3))

    def call(self, x):
        def turn(number, x, states):
            x += tf.tanh(x @ self.kernel - tf.reduce_mean(x, 0))
            return number + 1, x, states.write(number, x)

        _, last, states = tf.while_loop(lambda number, *_: number < 3, turn, (0, x, tf.TensorArray(tf.float32, 3)))
        return last * tf.reduce_mean(states.concat() ** 2) - tf.reduce_mean(tf.sin(x), 0)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize("has_threads", [False, True])
def test_collectives_inside_and_outside_a_loop_come_in_one_order(threads, monkeypatch, has_threads):
    monkeypatch.setattr("autodist_ray.compat.tf_internals.runs_in_turn", lambda: not has_threads)

    def program(random):
        model = keras.Sequential([keras.Input([3]), Unrolled(), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.001), "mse")
        return model.fit(*rows(120), 6, verbose=0).history, model

    assert_as_alone(program, failure_config=IMPATIENT)


def test_a_loss_over_the_states_of_a_loop(threads):
    def program(random):
        cell, optimizer = keras.layers.Dense(3, "tanh"), keras.optimizers.SGD(0.01)
        cell.build((None, 3))

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                states = tf.TensorArray(tf.float32, 3)
                for turn in tf.range(3):
                    x += cell(x)
                    states = states.write(turn, x)
                loss = tf.reduce_mean(states.concat() ** 2)
            optimizer.apply(tape.gradient(loss, cell.trainable_weights), cell.trainable_weights)
            return loss

        return [step(rows(6)[0]) for _ in range(20)], cell.weights

    assert_as_alone(program, counts=(1, 1), failure_config=IMPATIENT)


def test_a_step_of_ones_own_keeps_the_order_of_a_branch_and_the_collective_after_it(threads, monkeypatch):
    monkeypatch.setattr("autodist_ray.compat.tf_internals.runs_in_turn", lambda: False)

    def step(scale, x):
        slow = lambda: all_reduce(tf.reduce_sum(tf.linalg.inv(tf.eye(200) * scale)) * x, "sum")
        return tf.cond(x >= 0, slow, lambda: 0.0), all_reduce(x, "sum")

    own_rank = lambda context: np.float32(context.rank + 1)
    options = {"scaling_config": on_cpus(1, 1), "failure_config": IMPATIENT}
    with TFTrainer(AllReduce(), step, lambda: tf.Variable(2.0, trainable=False), own_rank, **options) as trainer:
        assert list(trainer.train(50).values()) == [(300, 3)] * 2


@pytest.mark.parametrize("builder", [AllReduce(), PS()], ids=["between replicas", "through an owner"])
def test_replicas_that_wait_for_each_other_are_reported_before_the_deadline(threads, builder):
    def step(weight, optimizer, rank):
        if rank > 0:
            all_reduce(rank, "sum")
        else:
            optimizer.apply([weight * 2], [weight])

    model = lambda: (tf.Variable([1.0]), keras.optimizers.SGD())
    options = {"scaling_config": on_cpus(1, 1), "failure_config": IMPATIENT}
    with TFTrainer(builder, step, model, lambda context: np.float32(context.rank), **options) as trainer:
        with pytest.raises(TrainingError, match=r"deadlock: rank 0 .* waits for .*; rank 1 .* waits for rank 0"):
            trainer.train()


@given(st.integers(2, 6), st.data())
def test_a_message_on_its_way_or_a_replica_at_work_is_no_deadlock(size, data):
    def ring(unread=None):
        sent = lambda rank: {(rank - 1) % size: 4 + (rank == unread)}
        return [Stall(rank, "", (rank + 1) % size, sent(rank), {(rank + 1) % size: 4}) for rank in range(size)]

    one, ranks = data.draw(st.integers(0, size - 1)), range(size)
    assert deadlocked(ring(), ranks) == ring()
    assert deadlocked(ring(unread=one), ranks) == []
    assert deadlocked([stall for stall in ring() if stall.number != one], ranks) == []
    ended = [stall._replace(waits_for=Waits.FOR_NOBODY) if stall.number == one else stall for stall in ring()]
    assert len(deadlocked(ended, ranks)) == size - 1


def in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


def test_a_process_that_is_forked_during_a_step_can_be_terminated():
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with interrupts.deferred():
            child = in_a_fork(lambda: time.sleep(5))
        child.terminate()
        child.join()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert child.exitcode == -signal.SIGTERM


def test_a_fork_that_reads_a_weight_of_the_hosts_gets_an_error(threads):
    def read():
        try:
            model.weights[0].numpy()
        except ValueError as error:
            os._exit(7 if "forked process reads" in str(error) else 1)

    with block():
        model = regression()
        model.train_on_batch(*rows())
        child = in_a_fork(read)
        child.join(20)
        child.kill()
    assert child.exitcode == 7
