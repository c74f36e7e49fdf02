"""Makes `tf.distribute`'s mirrored strategies do nothing: one replica, on the default device, with no scope.

Keras and `tf.nn.compute_average_loss` divide by the replicas that they see, and the whole batch is ours to split.

A real strategy on one device still changes some seeded numbers, and so does the stand-in: a `tf.random.Generator` of
its scope has another key inside `run`, and Keras looks at one batch before it fits or evaluates a model of its scope.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from typing import Callable, Iterator, Mapping, Sequence, TypeVar

import keras
import tensorflow as tf

from autodist_ray.compat.hooks import Handler, unconverted
from autodist_ray.compat.keras_loops import Epochs, take_one_batch
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compat.registry import private

T = TypeVar("T")
_Default: type = private("tensorflow.python.distribute.distribute_lib:_DefaultDistributionExtended")
_is_in_scope = contextvars.ContextVar("is_in_scope", default=False)
_is_in_run = contextvars.ContextVar("is_in_run", default=False)
_MARK = "autodist_is_of_a_scope"


class _OneDevice(_Default):
    worker_devices = parameter_devices = ("/job:localhost/replica:0/task:0/device:CPU:0",)

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy)
        # The script runs once, so it is the chief, whatever TF_CONFIG says.
        self._cluster_resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))

    @contextlib.contextmanager
    def _scope(self, strategy: tf.distribute.Strategy) -> Iterator[tf.distribute.Strategy]:
        with _setting(_is_in_scope, True):
            yield strategy

    def _call_for_each_replica(
        self, function: Callable[..., T], args: Sequence[tf.Tensor], kwargs: Mapping[str, tf.Tensor]
    ) -> T:
        with _setting(_is_in_scope, True), _setting(_is_in_run, True):
            return function(*args, **kwargs)


def is_of_a_scope(holder: keras.Model | tf.random.Generator) -> bool:
    return _MARK in vars(holder)


def as_its_step(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Keras takes a model's steps by `run` of the strategy in whose scope the model was made."""
    return _setting(_is_in_run, is_of_a_scope(model))


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    # A script may enter a scope and never leave it, or leave it on another thread, which `reset` refuses.
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)


def _standing_in(event: str, original: Handler) -> Handler:
    def make(strategy: tf.distribute.Strategy, *args: object, **kwargs: object) -> None:
        tf.distribute.Strategy.__init__(strategy, _OneDevice(strategy))

    def check_scope(extended: tf.distribute.StrategyExtended, error_message: str | None = None) -> None:
        if not isinstance(extended, _OneDevice):
            original(extended, error_message)

    def mark(holder: keras.Model | tf.random.Generator, *args: object, **kwargs: object) -> None:
        original(holder, *args, **kwargs)
        if _is_in_scope.get():
            vars(holder)[_MARK] = True

    def key(generator: tf.random.Generator, own: tf.Tensor) -> tf.Tensor:
        if not (is_of_a_scope(generator) and _is_in_run.get()):
            return original(generator, own)
        first_replica = tf.zeros([2], tf.uint64)
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[1], key=own, counter=first_replica, alg=generator.algorithm, dtype=tf.uint64
        )

    def look_ahead(model: keras.Model, iterator: Epochs | None = None, data_batch: tf.Tensor | None = None) -> None:
        original(model, iterator, data_batch)
        if is_of_a_scope(model) and iterator is not None:
            take_one_batch(vars(iterator).get("epochs", iterator))  # Ours holds one of Keras's.

    handlers: dict[str, Handler] = {each.__name__: each for each in (make, check_scope, mark, key, look_ahead)}
    return unconverted(functools.wraps(original)(handlers[event]))


standing_in = PatchSet("strategies", _standing_in).applied
"""For the strategies that are made meanwhile, which stay so."""
