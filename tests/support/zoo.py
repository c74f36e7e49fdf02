"""A small model with every kind of variable, and the one process that it is compared with.

A trainer gets one copy of the model for each optimizer, so that one start-up tests many.
"""

import keras
import numpy as np
import tensorflow as tf

from autodist_ray import TFTrainer
from tests.support import replicas

ROWS, BATCH = 37, 6
opt = keras.optimizers


def _undecayed_bias():
    optimizer = opt.AdamW(0.01, weight_decay=0.3)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


OPTIMIZERS = {
    "sgd": lambda: opt.SGD(0.1),
    "nesterov": lambda: opt.SGD(0.05, momentum=0.9, nesterov=True),
    "adagrad": lambda: opt.Adagrad(0.1),
    "adagrad decay": lambda: opt.Adagrad(0.1, weight_decay=0.1, clipvalue=0.05),
    "adam": lambda: opt.Adam(0.01, amsgrad=True),
    "adamw": _undecayed_bias,
    "nadam": lambda: opt.Nadam(0.01),
    "rmsprop": lambda: opt.RMSprop(0.003, momentum=0.5, centered=True),
    "adadelta": lambda: opt.Adadelta(1.0),
    "ftrl": lambda: opt.Ftrl(0.1),
    "schedule": lambda: opt.SGD(opt.schedules.ExponentialDecay(0.2, 3, 0.5)),
    "clipnorm": lambda: opt.SGD(0.5, clipnorm=0.05),
    "global_clipnorm": lambda: opt.Adagrad(0.5, global_clipnorm=0.1, loss_scale_factor=8.0),
    "accumulation": lambda: opt.SGD(0.3, momentum=0.5, gradient_accumulation_steps=3, global_clipnorm=0.2),
    "ema": lambda: opt.SGD(0.1, use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=4),
    "loss scale": lambda: opt.LossScaleOptimizer(opt.Adam(0.01, clipnorm=0.1), 4.0, dynamic_growth_steps=3),
    "schedule free": lambda: opt.ScheduleFreeAdamW(0.01),
}
NEED_WHOLE_VARIABLES = {
    "lamb": lambda: opt.Lamb(0.01),
    "adafactor": lambda: opt.Adafactor(0.01),
    "muon": lambda: opt.Muon(0.01),
}


class Net:
    def __init__(self, optimizer):
        draw = np.random.RandomState(0).normal
        self.table = keras.Variable(draw(0, 0.5, (ROWS, 4)), dtype="float32", name="table")
        self.kernel = keras.Variable(draw(0, 0.5, (4, 6)), dtype="float32", name="kernel")
        self.bias = keras.Variable(draw(0, 0.5, 6), dtype="float32", name="bias")
        self.gain = keras.Variable(1.5, dtype="float32", name="gain")
        self.unused = keras.Variable(draw(0, 0.5, (2, 3)), dtype="float32", name="unused")
        self.optimizer = {**OPTIMIZERS, **NEED_WHOLE_VARIABLES}[optimizer]()

    @property
    def variables(self):
        return [self.table, self.kernel, self.bias, self.gain, self.unused]

    def gradients(self, ids, target):
        with tf.GradientTape() as tape:
            hidden = tf.reduce_mean(keras.ops.take(self.table, ids, axis=0), axis=1)
            loss = tf.reduce_mean(tf.square(self.gain * tf.tanh(hidden @ self.kernel + self.bias) - target))
            scaled = self.optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, self.variables)


def model_creator(config, context=None):
    nets = [Net(name) for name in config["optimizers"]]
    if context:
        replicas.watch(context, variables_of(nets))
    return nets


def variables_of(nets):
    return [variable for net in nets for variable in net.variables]


def batches(count=120):
    random = np.random.RandomState(1)
    # The last rows are never looked up, and others repeat within a batch.
    return random.randint(0, ROWS - 3, (count, BATCH, 3)), random.normal(size=(count, BATCH, 6)).astype("float32")


def data_creator():
    return tf.data.Dataset.from_tensor_slices(batches())


def train_step(nets, batch):
    for index, net in enumerate(nets):
        loss, gradients = net.gradients(*batch)
        if index % 2:
            net.optimizer.apply(gradients, net.variables)
        else:
            net.optimizer.apply_gradients(zip(gradients, net.variables))
    return loss


def trainer(builder, optimizers, scaling, **options):
    config = {"optimizers": list(optimizers)}
    return TFTrainer(builder, train_step, model_creator, data_creator, config=config, scaling_config=scaling, **options)


def one_process(optimizers, replicas_by_step, before_mean=list):
    """The models after steps in which each optimizer is handed the dense mean of so many batches' gradients."""
    nets = model_creator({"optimizers": optimizers})
    for net in nets:
        net.optimizer.build(net.variables)

        @tf.function
        def step(ids, targets, net=net):
            each = [before_mean(net.gradients(*batch)[1]) for batch in zip(tf.unstack(ids), tf.unstack(targets))]
            dense = [None if g[0] is None else sum(map(tf.convert_to_tensor, g)) / len(g) for g in zip(*each)]
            net.optimizer.apply(dense, net.variables)

        (ids, targets), start = batches(), 0
        for count in replicas_by_step:
            step(ids[start : start + count], targets[start : start + count])
            start += count
    return nets


def assert_same(nets, expected, tolerance=1e-5):
    for net, other in zip(nets, expected, strict=True):
        for variable, wanted in zip(net.variables, other.variables):
            what = f"{variable.name} under {type(net.optimizer).__name__} {nets.index(net)}"
            np.testing.assert_allclose(variable.numpy(), wanted.numpy(), atol=tolerance, rtol=0, err_msg=what)
