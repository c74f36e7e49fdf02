"""The faster updates, against Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.runtime.update import kernels

opt = keras.optimizers
FUSED = {
    "GradientDescent": [lambda: opt.SGD(0.1)],
    "KerasMomentum": [lambda: opt.SGD(0.1, 0.9), lambda: opt.SGD(0.1, 0.9, nesterov=True)],
    "Adam": [
        lambda: opt.Adam(opt.schedules.CosineDecay(0.01, 10), beta_1=0.8, beta_2=0.99, epsilon=1e-3),
        lambda: opt.AdamW(0.01, 0.1, beta_2=0.95, gradient_accumulation_steps=3),
    ],
    "AdamWithAmsgrad": [lambda: opt.Adam(0.01, beta_2=0.9, amsgrad=True)],
    "AdaMax": [lambda: opt.Adamax(0.01, epsilon=1e-2)],
    "Adadelta": [lambda: opt.Adadelta(1.0, epsilon=1e-4)],
    "AdagradV2": [lambda: opt.Adagrad(0.1)],
    "RMSProp": [lambda: opt.RMSprop(0.01, momentum=0.5, epsilon=1e-2)],
    "CenteredRMSProp": [lambda: opt.RMSprop(0.01, momentum=0.5, centered=True)],
    None: [
        lambda: opt.Adam(0.01, beta_2=tf.constant(0.9)),
        lambda: opt.Adagrad(0.1, initial_accumulator_value=0.0),
        lambda: opt.Adagrad(0.1, epsilon=0.1),
        lambda: opt.RMSprop(0.01),
    ],
}


def trained(make, dtype, is_sped_up):
    random, optimizer = np.random.RandomState(0), make()
    variable = keras.Variable(random.randn(9, 5), dtype=dtype)
    optimizer.build([variable])

    @tf.function(autograph=False)
    def step(gradient):
        if not is_sped_up:
            return optimizer.apply([gradient], [variable])
        with kernels.sped_up(optimizer, {}):
            optimizer.apply([gradient], [variable])

    for _ in range(12):
        gradient = (random.randn(9, 5) * 10.0 ** np.arange(-4, 1)).astype(dtype)
        step(gradient)
    graph = step.get_concrete_function(gradient).graph.as_graph_def()
    ops = {node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes}
    fused = {op[len("ResourceApply") :] for op in ops if "ResourceApply" in op}
    compiled = {"compiled" for function in graph.library.function if function.attr["_XlaMustCompile"].b}
    return [variable, *optimizer.variables], fused | compiled


@pytest.mark.parametrize(("op", "make"), [(op, make) for op, makers in FUSED.items() for make in makers])
def test_a_fused_update_is_that_of_keras(op, make):
    (ours, ops), (theirs, _) = trained(make, "float32", True), trained(make, "float32", False)
    assert ops == ({op} if op else set())
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-5, atol=1e-5, err_msg=own.name)


@pytest.mark.parametrize("beta", [0.999, 0.9999])
def test_adams_velocity_is_that_of_keras_where_its_op_would_round_the_decay(beta):
    make = lambda: opt.Adam(0.01, beta_2=beta, epsilon=1e-3)
    (ours, ops), (theirs, _) = trained(make, "float32", True), trained(make, "float32", False)
    assert ops == {"Adam", "GradientDescent"}
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6)
    np.testing.assert_allclose(ours[-1], theirs[-1], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "beta"), [("float32", 0.9999), ("float64", 0.9), ("float16", 0.9)])
def test_what_would_be_rounded_differently_is_left_to_keras(dtype, beta):
    make = lambda: opt.Adam(0.01, beta_1=beta, epsilon=1e-3)
    (ours, ops), (theirs, _) = trained(make, dtype, True), trained(make, dtype, False)
    assert not ops
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6)


@pytest.mark.parametrize("make", [opt.Adam, opt.RMSprop, opt.Nadam, opt.Ftrl])
def test_a_large_update_that_is_not_one_op_is_compiled(make, monkeypatch):
    monkeypatch.setattr(kernels, "_COMPILED_SIZE", 45)
    (ours, ops), (theirs, _) = trained(make, "float32", True), trained(make, "float32", False)
    assert ops == {"compiled"}
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-5, atol=1e-5, err_msg=own.name)


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda: opt.Adam(0.01), 1500),
        (lambda: opt.AdamW(0.01, 0.1, amsgrad=True, beta_2=0.99), 20),
        (lambda: opt.Adam(0.01, beta_1=0.0), 20),
    ],
)
def test_adam_on_rows_is_that_of_keras_on_the_whole_table(make, steps):
    """Most rows only decay after the first step, which is where a rounded decay would show."""
    random, shape = np.random.RandomState(0), (4200, 16)
    start, ours, theirs = random.randn(*shape), make(), make()
    table, dense = keras.Variable(start, dtype="float32"), keras.Variable(start, dtype="float32")
    ours.build([table])
    theirs.build([dense])

    @tf.function(autograph=False)
    def step(ids, gradient):
        theirs.apply([tf.scatter_nd(ids[:, None], gradient, shape)], [dense])
        with kernels.sped_up(ours, {id(table.value): ids}):
            ours.apply([gradient], [table])

    for number in range(steps):
        step(random.permutation(20 if number else 4200)[:9].astype("int32"), random.randn(9, 16).astype("float32"))
    np.testing.assert_allclose(table, dense, atol=1e-5)
    np.testing.assert_allclose(ours.variables[2], theirs.variables[2], atol=1e-6)
    np.testing.assert_allclose(ours.variables[3], theirs.variables[3], rtol=5e-6)
