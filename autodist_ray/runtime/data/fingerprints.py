"""Fingerprints a `tf.data` pipeline. Replicas read their own copies only if the fingerprints are equal."""

from __future__ import annotations

import hashlib
import re
from typing import Callable, Iterator

import numpy as np
import tensorflow as tf

from autodist_ray.compat import datasets
from autodist_ray.compat.datasets import Stage, StageType
from autodist_ray.compiler.walk import all_nodes
from autodist_ray.data import files
from autodist_ray.model.assets import table_digests
from autodist_ray.model.randomness import is_seed
from autodist_ray.runtime.data.pipeline import Pipeline

_UNORDERED = re.compile("Random|Sampling|Multinomial|Rng|PyFunc|Generator|Iterator|DataService|Snapshot|Variable")


def fingerprint(pipeline: Pipeline, tick: Callable[[], None] = lambda: None) -> bytes | None:
    """Equal for copies that give the same rows in the same order; None if that cannot be known.

    Also None if costly work lies in the base, which every copy would repeat.
    """
    every = list(datasets.stages_of(pipeline.dataset))
    if any(stage.kind is StageType.SHUFFLE and not stage.is_seeded for stage in every):
        return None
    facts: list[object] = [fact for stage in every for fact in (stage.kind.name, *stage.settings)]
    base = [stage.kind for stage in datasets.stages_of(pipeline.base)]
    nodes: list[tf.compat.v1.NodeDef] = []
    if StageType.OTHER in base or StageType.FLAT_MAP in base or StageType.MAP in base:
        graph = _orderly_graph(pipeline.base) if pipeline.maps and StageType.MAP not in base else None
        if graph is None:
            return None
        facts, nodes = facts + _constants(graph), all_nodes(graph)
    has_names = not any(files.READERS.match(node.op) for node in nodes)
    for stage in pipeline.maps:
        own = all_nodes(stage.function.graph.as_graph_def())
        if not files.map_names_its_files(own, has_names and stage is pipeline.maps[0]):
            return None
        facts, nodes = facts + _facts_of_map(stage), nodes + own
    if any(files.READERS.match(node.op) or "PyFunc" in node.op for node in nodes):
        try:
            facts += files.facts_of(_texts(facts, nodes), tick)
        except OSError:
            return None
    if calls_python(pipeline):
        # Python may keep state, or hold another order on each replica.
        first, again = (_digest(tf.nest.flatten(each, expand_composites=True)) for each in pipeline.sample())
        if first != again:
            return None
        facts.append(first)
    return _digest(facts)


def calls_python(pipeline: Pipeline) -> bool:
    return any(
        "PyFunc" in node.op for stage in pipeline.maps for node in all_nodes(stage.function.graph.as_graph_def())
    )


def _orderly_graph(base: tf.data.Dataset) -> tf.compat.v1.GraphDef | None:
    try:
        graph = datasets.graph_of(base)
    except tf.errors.OpError:
        return None
    in_functions = [node.op for function in graph.library.function for node in function.node_def]
    if any("Shuffle" in kind for kind in in_functions):
        return None
    for node in all_nodes(graph):
        is_sloppy = "sloppy" in node.attr and node.attr["sloppy"].b
        is_sloppy |= "deterministic" in node.attr and node.attr["deterministic"].s == b"false"
        if is_sloppy or (_UNORDERED.search(node.op) and node.op != "DummySeedGenerator"):
            return None
    return graph if files.base_names_its_files(all_nodes(graph)) else None


def _texts(facts: list[tf.Tensor | object], nodes: list[tf.compat.v1.NodeDef]) -> Iterator[bytes]:
    for fact in facts:
        if isinstance(fact, tf.Tensor) and fact.dtype == tf.string:
            yield from tf.reshape(fact, [-1]).numpy()
    for node in nodes:
        if node.op == "Const":
            yield from node.attr["value"].tensor.string_val


def _facts_of_map(stage: Stage) -> list[object]:
    function = stage.function
    captured = [tensor for tensor in function.captured_inputs if tensor.dtype not in (tf.resource, tf.variant)]
    variables = [variable.value() for variable in function.graph.variables if not is_seed(variable)]
    return [*_constants(function.graph.as_graph_def()), *captured, *variables, *table_digests(function)]


def _constants(graph: tf.compat.v1.GraphDef) -> list[bytes]:
    """Sorted, because the names and the order of functions differ between processes."""
    values = (node.attr["value"].tensor for node in all_nodes(graph) if node.op == "Const")
    return sorted(
        hashlib.sha256(v.SerializeToString()).digest() for v in values if v.dtype != tf.resource.as_datatype_enum
    )


def _digest(facts: list[tf.Tensor | object]) -> bytes:
    digest = hashlib.sha256()
    for fact in facts:
        if not isinstance(fact, tf.Tensor):
            digest.update(repr(fact).encode())
        elif fact.dtype == tf.resource:
            continue
        elif fact.dtype in (tf.string, tf.variant):
            digest.update(tf.io.serialize_tensor(fact).numpy())
        else:
            digest.update(np.ascontiguousarray(fact).reshape(-1).view(np.uint8).data)
    return digest.digest()
