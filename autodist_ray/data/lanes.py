"""Deals the files of a pipeline that shuffles them with no seed, and so owes the script no order.

Each pass shuffles the files, and deals them to a fixed number of *lanes*. A lane is the script's own pipeline, up to
its batch, on those files. All that the script has left to chance gets a seed from the lane. So any process can read a
lane again, and find the same rows: that is how a pass goes on after a host is lost.
"""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from typing import Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from autodist_ray.compat import datasets, graphs
from autodist_ray.compat.datasets import Chain
from autodist_ray.compiler.walk import all_nodes, walk
from autodist_ray.data import files
from autodist_ray.protocol.messages import Lane

# What these make of an element depends on no other element.
_BY_ELEMENT = re.compile(
    "((Legacy)?Parallel)?(Map|FlatMap|Interleave|Filter)Dataset|(Unbatch|IgnoreErrors|Prefetch)Dataset$"
)
_SHUFFLE, _REPEAT, _OPTIONS = "ShuffleDatasetV3", "RepeatDataset", "OptionsDataset"
# Inside a stage's function, these have state that a lane could not copy, or an order that it could not fix.
_REFUSED = re.compile("PyFunc|Var|Mutable|Table(Insert|Remove)|Shuffle(And|Data)|Interleave|RandomDataset|Print|Cache")
_AUTOTUNE = -1


@dataclass(frozen=True)
class DealtFiles:
    graph: bytes
    """Of the rows' dataset, with no `repeat`, no shuffle of the files, and no values in its source."""
    source: Sequence[np.ndarray]
    """The files' names, and whatever comes with each."""
    rows: Sequence[tf.TensorSpec]
    repeats: int
    """How often the script repeats the rows. Below 0 stands for no end."""
    digest: bytes
    """Of the files, as the driver sees them."""

    def are_here(self) -> bool:
        return self.digest == _digest_of(self.source)

    def rows_of(self, lane: Lane) -> tf.data.Dataset:
        graph = tf.compat.v1.GraphDef.FromString(self.graph)
        chain = datasets.chain_of(graph)
        # Unlike NumPy's newer generators, this one gives the same numbers in every version.
        own = np.random.RandomState(lane.seed).permutation(len(self.source[0]))[lane.number :: lane.among]
        for index, values in enumerate(self.source):
            _set(chain, chain.stages[0], index, values[own])
        seeds = np.random.RandomState([lane.seed, lane.number])
        for stage in chain.stages:
            if stage.op == _SHUFFLE:
                _set(chain, stage, 2, np.int64(seeds.randint(1, 2**31)))
        for node in filter(_draws, all_nodes(graph)):
            node.attr["seed"].i, node.attr["seed2"].i = seeds.randint(1, 2**31, 2).tolist()
        return datasets.from_graph(graph, self.rows)


def dealt_files(rows: tf.data.Dataset) -> DealtFiles | None:
    """None unless `rows` shuffles a list of files with no seed, and then makes rows of each file by itself."""
    graph = datasets.graph_of(rows)
    chain = datasets.chain_of(graph)
    source, *stages = chain.stages
    if source.op != "TensorSliceDataset" or any(
        chain.input(source, at).op != "Const" for at in range(len(source.input))
    ):
        return None
    if not all(_BY_ELEMENT.match(stage.op) or stage.op in (_SHUFFLE, _REPEAT, _OPTIONS) for stage in stages):
        return None
    inside = [_nodes_inside(graph, stage) for stage in stages]
    readers = [at for at, nodes in enumerate(inside) if any(files.READERS.match(node.op) for node in nodes)]
    if len(readers) != 1 or any(inside[: readers[0]]) or not files.base_names_its_files(inside[readers[0]]):
        return None
    if not all(_can_repeat(node) for nodes in inside for node in nodes) or any(map(_is_changing, graph.node)):
        return None
    shuffle = next((stage for stage in stages if stage.op == _SHUFFLE), None)
    # A shuffle after a map that reads one picture shuffles files too. After a reader of records, it does not.
    makes_many = [at for at, stage in enumerate(stages) if re.search("FlatMap|Interleave|Unbatch", stage.op)]
    if shuffle is None or stages.index(shuffle) > min(makes_many, default=len(stages)) or _is_fixed(chain, shuffle):
        return None
    values = [chain.value(source, index).numpy() for index in range(len(source.input))]
    repeats = [int(chain.value(stage, 1).numpy()) for stage in stages if stage.op == _REPEAT]
    for index, each in enumerate(values):
        _set(chain, source, index, each[:0])
    for stage, nodes in zip(stages, inside):
        _fix_order(chain, stage, any(map(_draws, nodes)))
    _drop(graph, [stage for stage in stages if stage is shuffle or stage.op in (_REPEAT, _OPTIONS)])
    times = 0 if 0 in repeats else -1 if min(repeats, default=1) < 0 else int(np.prod(repeats))
    return DealtFiles(graph.SerializeToString(), values, tf.nest.flatten(rows.element_spec), times, _digest_of(values))


def _nodes_inside(graph: tf.compat.v1.GraphDef, stage: NodeDef) -> list[NodeDef]:
    """Of its function, and of those that that calls."""
    library = {function.signature.name: function.node_def for function in graph.library.function}

    def called(nodes: Sequence[NodeDef]) -> Iterator[str]:
        values = (value for node in nodes for value in node.attr.values())
        return (each.name for value in values for each in (value.func, *value.list.func) if each.name in library)

    return [node for name in walk(called([stage]), lambda name: called(library[name])) for node in library[name]]


def _can_repeat(node: NodeDef) -> bool:
    """Whether another process would get the same from it. An op that is not TensorFlow's own may be missing there."""
    if not hasattr(tf.raw_ops, node.op) or _REFUSED.search(node.op):
        return False
    is_known = re.search("Dataset|LookupTable(Find|Size)|Assert|Call$|If$|While$|Case$|ReadFile", node.op)
    return bool(is_known) or _draws(node) or not graphs.is_stateful_kind(node.op)


def _is_changing(node: NodeDef) -> bool:
    """A graph holds a copy of a variable or a mutable table, which the script may change later."""
    return bool(re.search("Var|Mutable", node.op))


def _draws(node: NodeDef) -> bool:
    return "seed" in node.attr and "seed2" in node.attr


def _is_fixed(chain: Chain, shuffle: NodeDef) -> bool:
    """Whether the script has decided on its order, or on having the same one in every pass."""
    seeds = [chain.value(shuffle, index).numpy() for index in (2, 3)]
    buffer = chain.value(shuffle, 1).numpy()
    return any(seeds) or buffer == 1 or not shuffle.attr["reshuffle_each_iteration"].b


def _fix_order(chain: Chain, stage: NodeDef, draws: bool) -> None:
    """Take out of a stage what would let its order depend on the machine, or on the timing of threads."""
    if stage.op == _SHUFFLE:
        generator = chain.input(stage, 4)
        generator.CopyFrom(NodeDef(name=generator.name, op="DummySeedGenerator"))
    if "deterministic" in stage.attr:
        stage.attr["deterministic"].s = b"true"
    if "sloppy" in stage.attr:
        stage.attr["sloppy"].b = False
    if "Interleave" in stage.op:
        cycle = 1 + len(stage.attr["Targuments"].list.type)
        if chain.value(stage, cycle).numpy() == _AUTOTUNE:
            _set(chain, stage, cycle, np.int64(os.cpu_count() or 1))
    if draws and stage.op.startswith("Parallel"):
        _set(chain, stage, len(stage.input) - 1, np.int64(1))


def _drop(graph: tf.compat.v1.GraphDef, stages: Sequence[NodeDef]) -> None:
    """Nothing then depends on them, so they are never made."""
    for stage in stages:
        for node in graph.node:
            if node.input and node.input[0] == stage.name:
                node.input[0] = stage.input[0]


def _set(chain: Chain, stage: NodeDef, index: int, values: np.ndarray | np.generic) -> None:
    constant = chain.constant(stage, index)
    constant.CopyFrom(tf.make_tensor_proto(values, tf.as_dtype(constant.dtype), values.shape))


def _digest_of(source: Sequence[np.ndarray]) -> bytes:
    """A URI names the same file everywhere, but not every host may be allowed to read it."""
    texts = [text for values in source if values.dtype == object for text in values.flat]
    uris = [text for text in texts if re.match(rb"(?!file:)[a-z0-9]+://", text)]
    try:
        facts = files.facts_of(texts, lambda: None), [tf.io.gfile.stat(uri).length for uri in uris[:1]]
    except (OSError, tf.errors.OpError):
        return os.urandom(32)
    return hashlib.sha256(repr(facts).encode()).digest()
