"""Random functions that loop over data give TensorFlow's answer when they are cut into sections and run in pieces."""

import random

import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.compat import functions
from autodist_ray.driver.distribute.loops.data_loops import DataLoop
from autodist_ray.driver.distribute.loops.functions import ScriptFunction
from tests.support.tiers import quick

VALUES = [0.0, 1.0, 1.0, -2.5, 0.25, 3.0]


def over(source, body, value, limit):
    """AutoGraph converts it."""
    count = 0
    for element in source:
        value = body(value + tf.reduce_sum(element))
        count += 1  # noqa: SIM113, as enumerate would add a stage to the dataset
        if limit is not None and count >= limit:
            break
    return value


class Program:
    """Its statements each turn one number into the next, and use two variables, an iterator and a dataset."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.variables = [tf.Variable(1.0), tf.Variable(0.0)]
        length = self.random.choice([0, 1, 5])
        self.dataset = tf.data.Dataset.from_tensor_slices(np.float32(VALUES[:length])).batch(2)
        self.iterator = iter(tf.data.Dataset.from_tensor_slices(VALUES).repeat(self.random.choice([1, 3])))
        self.endless = iter(tf.data.Dataset.from_tensor_slices(VALUES).repeat())
        first, rest = self.looping(2), self.block(2)
        self.function = tf.function(lambda value: rest(first(value)))

    def block(self, depth):
        kinds = [self.plain, self.plain, self.reading, *[self.looping, self.branching] * bool(depth)]
        statements = [self.random.choice(kinds)(depth) for _ in range(self.random.randint(1, 4))]

        def run(value):
            for statement in statements:
                value = tf.sin(statement(value))
            return value

        return run

    def plain(self, depth):
        variable = self.random.choice(self.variables)
        # The last two leave the number alone, so nothing but the variable orders them.
        return self.random.choice(
            [
                lambda value: value + variable,
                lambda value: variable.assign(0.5 * variable + value) + 0,
                lambda value: [variable.assign_add(1.0), value][1],
                lambda value: [variable.assign(0.5 * self.variables[0] - self.variables[1]), value][1],
            ]
        )

    def reading(self, depth):
        def optional(value):
            element = self.iterator.get_next_as_optional()
            return tf.cond(element.has_value(), lambda: value + element.get_value(), lambda: value - 1)

        return self.random.choice([optional, lambda value: value + next(self.endless)])

    def branching(self, depth):
        first, second = self.block(depth - 1), self.block(depth - 1)
        return lambda value: tf.cond(value > 0, lambda: first(value), lambda: second(value))

    def looping(self, depth):
        body, limit, count = self.block(depth - 1), self.random.choice([None, 1, 2]), self.random.choice([0, 2])

        def listed(value):
            def step(index, value, found):
                value = body(value + next(self.endless))
                return index + 1, value, found.write(index, value)

            empty = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[])
            _, value, found = tf.while_loop(lambda index, *_: index < count, step, (0, value, empty), None, 1)
            return value + tf.reduce_sum(found.stack())

        return self.random.choice(
            [
                listed,
                lambda value: over(self.dataset, body, value, limit),
                lambda value: over(iter(self.dataset), body, value, limit),
                lambda value: [over(self.dataset, body, 0.0, limit), value][1],
            ]
        )

    def outcome(self):
        results = [self.function(tf.constant(value)) for value in (0.0, 1.0)]
        return [float(each) for each in (*results, *self.variables, next(self.endless), next(self.iterator, 9))]


def in_pieces(concrete, inputs, call, here):
    trace = ScriptFunction.of(concrete, call, None).trace_of(concrete, inputs, call)
    outputs = DataLoop(trace, lambda routine, given: routine.on_the_driver(given) or ()).run(inputs)
    return concrete.function_type.pack_output(outputs)


@pytest.mark.parametrize("seed", quick(range(24), 0, 1))
def test_a_random_function(seed):
    expected, program = Program(seed).outcome(), Program(seed)
    with functions.diverted(in_pieces):
        np.testing.assert_allclose(program.outcome(), expected, rtol=1e-5, atol=1e-5)
