"""One replica's batches as NumPy. AutoDist would copy the input pipeline, and every replica get the same rows."""

from __future__ import annotations

import random
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from autodist_ray.errors import ConfigError
from autodist_ray.protocol.job import Context, as_arguments, call_creator, takes_context


class Feed:
    def __init__(self, code: Mapping[str, Any], context: Context, seed: int, position: int | None = None) -> None:
        """`position` is the index of the next batch in the data as it would be if repeated."""
        self._code, self._context, self._seed = code, context, seed
        self.shards_itself = takes_context(code["data_creator"])
        first, self._stride = (0, 1) if self.shards_itself else (context.rank, context.num_replicas)
        self.position = first if position is None else position
        self._graph = tf.Graph()
        self._session = tf.compat.v1.Session(
            graph=self._graph, config=tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        )
        self._sources = self._create()
        self._streams = [self._stream(index) for index in range(len(self._sources))]
        self._ahead = tuple(map(next, self._streams))

    def types(self) -> tuple[Any, ...]:
        def spec(values: Any, may_vary: bool) -> Any:
            return tf.TensorSpec([None, *values.shape[1:]] if may_vary and values.ndim else values.shape, values.dtype)

        return tuple(
            tf.data.experimental.get_structure(source)
            if _is_dataset(source)
            else tf.nest.map_structure(lambda values, source=source: spec(values, hasattr(source, "get_next")), first)
            for source, first in zip(self._sources, self._ahead)
        )

    def next(self) -> tuple[Any, ...]:
        batch, self._ahead = self._ahead, tuple(map(next, self._streams))
        self.position += self._stride
        return batch

    def _create(self) -> tuple[Any, ...]:
        """Seeded alike on every replica, so that shuffles agree."""
        random.seed(self._seed)
        np.random.seed(self._seed)
        with self._graph.as_default():
            tf.compat.v1.set_random_seed(self._seed)
            return as_arguments(call_creator(self._code["data_creator"], self._code["config"], self._context))

    def _stream(self, index: int) -> Iterator[Any]:
        source, start = self._sources[index], self.position
        if _is_dataset(source):
            with self._graph.as_default():
                dealt = source.repeat().skip(start).shard(self._stride, 0)
                iterator = tf.compat.v1.data.make_initializable_iterator(dealt)
                self._session.run([tf.compat.v1.tables_initializer(), iterator.initializer])
            yield from self._elements(iterator.get_next)
        elif hasattr(source, "get_next"):
            count, before = 0, -1
            while count > before:
                before = count
                for element in self._elements(source.get_next):
                    if count >= start and (count - start) % self._stride == 0:
                        yield element
                    count += 1
                source = self._create()[index]
        else:
            whole = next(self._elements(lambda: np.asarray(source) if isinstance(source, list) else source))
            while True:
                yield whole
        raise ConfigError("The training data is empty on this replica, which AutoDist cannot do without.")

    def _elements(self, get_next: Callable[[], Any]) -> Iterator[Any]:
        """`get_next` gives values at each call, or once the tensors that do."""
        try:
            with self._graph.as_default():
                element = get_next()
            while any(map(tf.is_tensor, tf.nest.flatten(element))):
                yield tf.nest.map_structure(np.asarray, self._session.run(element))
            while True:
                yield tf.nest.map_structure(np.asarray, element)
                element = get_next()
        except (StopIteration, tf.errors.OutOfRangeError):
            return


def _is_dataset(source: Any) -> bool:
    return hasattr(source, "element_spec") and not hasattr(source, "get_next")
