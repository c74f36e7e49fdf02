"""An embedding whose words repeat in a batch trains as under Keras alone, which squares each repeat by itself."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.strategy import PS, AllReduce, Parallax, PartitionedPS, RandomAxisPartitionAR
from tests.cases.text import Text, text
from tests.support.alone import assert_as_alone
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("threads")
kinds = keras.optimizers


class Halved(kinds.Adagrad):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


def with_a_replaced_method():
    optimizer = kinds.Adagrad(0.1)
    step = optimizer.update_step
    optimizer.update_step = lambda *given: step(*given)
    return optimizer


OPTIMIZERS = {
    "Adam": lambda: kinds.Adam(0.01),
    "RMSprop": lambda: kinds.RMSprop(0.01),
    "SGD with clipvalue": lambda: kinds.SGD(0.1, clipvalue=0.05),
    "a replaced method": with_a_replaced_method,
    "Adagrad": lambda: kinds.Adagrad(0.1),
    "AdamW with amsgrad": lambda: kinds.AdamW(0.01, 0.1, amsgrad=True),
    "SGD with momentum": lambda: kinds.SGD(0.001, 0.9, nesterov=True),
    "accumulation": lambda: kinds.Adam(0.01, gradient_accumulation_steps=2, clipnorm=0.1),
    "a loss scale": lambda: kinds.LossScaleOptimizer(kinds.Adam(0.01), 4.0),
    "a subclass": lambda: Halved(0.1),
    **{name: getattr(kinds, name) for name in "Adadelta Adafactor Adamax Ftrl Lamb Lion Nadam".split()},
}


@pytest.mark.versions
@pytest.mark.parametrize("name", quick(list(OPTIMIZERS), "Adam", "RMSprop"))
def test_every_optimizer_treats_repeated_rows_as_it_does_alone(name):
    assert_as_alone(text(OPTIMIZERS[name]))


LAYOUTS = [
    (PartitionedPS(), (1, 2), {"clipnorm": 0.1}),
    (RandomAxisPartitionAR(), (2, 1), {"global_clipnorm": 0.1}),
    (PartitionedPS(), (2, 2, 0), {"global_clipnorm": 0.1}),
    (PS(), (1, 2), {"clipvalue": 0.05}),
    (Parallax(), (1, 2), {}),
    (AllReduce(), (1,), {}),
    (AllReduce(), (2, 2), {"clipnorm": 0.1}),
    (AllReduce(), (1, 1), {"global_clipnorm": 0.1}),
]


@pytest.mark.parametrize(("builder", "counts", "options"), quick(LAYOUTS, LAYOUTS[0]))
def test_every_strategy_keeps_repeated_rows_apart(builder, counts, options):
    assert_as_alone(text(lambda: kinds.Adagrad(0.1, **options)), builder, counts)


def test_a_loop_of_ones_own_may_clip_the_rows_itself():
    def program(random):
        model, optimizer = Text(), kinds.Adam(0.01)

        @tf.function
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(ids) - 1) ** 2)
            gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 0.5)
            optimizer.apply(gradients, model.trainable_weights)
            return norm

        model(np.zeros((1, 5), "int64"))
        return [step(random.randint(4, size=(7, 5))) for _ in range(4)], model, optimizer.variables

    assert_as_alone(program)
