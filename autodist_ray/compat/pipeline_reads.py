"""Tells which variables a `tf.data` pipeline reads. Its functions run where no Python does, so no read can be seen.

What has been found is noted on the pipeline's own tensor: a dataset's variant, or an iterator's handle. That tensor is
all that a `tf.function` keeps of it. A pipeline that cannot be looked into counts as reading `ANY_VARIABLE`.
"""

from __future__ import annotations

import itertools
from typing import Iterator, Sequence

import tensorflow as tf

from autodist_ray.compat.registry import private
from autodist_ray.compat.tf_internals import ConcreteFunction

_VariantDataset: type = private("tensorflow.python.data.ops.dataset_ops:_VariantDataset")
ANY_VARIABLE = tf.TensorSpec((), tf.resource)
"""Stands among handles for those of all variables."""
_NOTE = "autodist_reads"


def expanded(handles: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
    """Each of them, and for a pipeline's, the handles that it reads."""
    for handle in handles:
        yield handle
        yield from getattr(handle, _NOTE, ())


def of_dataset(dataset: tf.data.Dataset) -> Sequence[tf.Tensor]:
    """The handles of the variables that it reads, among others."""
    variant = dataset._variant_tensor_attr
    if tf.is_symbolic_tensor(variant):
        return ()  # The function that is being traced captures them itself.
    if not hasattr(variant, _NOTE):
        sources = dataset._inputs()
        functions = [each.function for each in dataset._functions()]
        found = [*map(of_dataset, sources), *(of_call(function, function.captured_inputs) for function in functions)]
        holds_datasets = any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(dataset.element_spec))
        if not sources and (holds_datasets or isinstance(dataset, _VariantDataset)):
            found.append(_of_variant(variant))
        handles = {id(handle): handle for handle in expanded(list(itertools.chain(*found)))}
        setattr(variant, _NOTE, [handle for handle in handles.values() if handle.dtype is tf.resource])
    return getattr(variant, _NOTE)


def of_call(function: ConcreteFunction, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """The inputs, and `ANY_VARIABLE` if one of them may be a pipeline that was not seen being made or used."""
    unseen = [each for each in inputs if each.dtype in (tf.resource, tf.variant) and not hasattr(each, _NOTE)]
    if not (unseen and _uses_pipelines(function)):
        return inputs
    of_variables = {id(vars(variable).get("_handle")) for variable in function.graph.variables}
    unseen = [each for each in unseen if id(each) not in of_variables and not tf.is_symbolic_tensor(each)]
    return [*inputs, *(handle for each in unseen for handle in _of_variant(each))]


def note_iterator(handle: tf.Tensor, dataset: tf.data.Dataset | None) -> None:
    if dataset is not None and not hasattr(handle, _NOTE):
        setattr(handle, _NOTE, of_dataset(dataset))


def with_no_reads(variant: tf.Tensor) -> tf.Tensor:
    """For a dataset that is rebuilt from another, whose reads the caller announces; or a table of ours."""
    setattr(variant, _NOTE, ())
    return variant


def _of_variant(tensor: tf.Tensor) -> Sequence[tf.Tensor]:
    """With no Python object to ask, a dataset's graph still shows whether it uses any resource at all."""
    if tensor.dtype is not tf.variant:
        return [ANY_VARIABLE]
    try:
        graph = tf.compat.v1.GraphDef.FromString(tf.raw_ops.DatasetToGraphV2(input_dataset=tensor).numpy())
        arguments = (each for function in graph.library.function for each in function.signature.input_arg)
        uses_resources = any(each.type == tf.resource.as_datatype_enum for each in arguments)
    except tf.errors.OpError:
        uses_resources = True
    setattr(tensor, _NOTE, [ANY_VARIABLE] if uses_resources else [])
    return getattr(tensor, _NOTE)


def _uses_pipelines(function: ConcreteFunction) -> bool:
    if "autodist_uses_pipelines" not in vars(function):
        graph = function.graph.as_graph_def()
        nodes = itertools.chain(graph.node, *(each.node_def for each in graph.library.function))
        # A pipeline's own function may also just hand on a dataset, as that of `flat_map` does.
        returns_variants = any(each.dtype is tf.variant for each in function.outputs)
        uses = returns_variants or any("Dataset" in node.op or "Iterator" in node.op for node in nodes)
        vars(function)["autodist_uses_pipelines"] = uses
    return vars(function)["autodist_uses_pipelines"]
