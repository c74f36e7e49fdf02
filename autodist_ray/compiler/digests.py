"""Hashes what a traced step computes, so that two processes can tell whether they have traced the same."""

from __future__ import annotations

import hashlib

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Node, Step, Tensor

_SHOW_TEXT = (*ir.CHECKS, ir.SUMMARY, "PrintV2", "StringFormat")


def of_node(step: Step, node: Node) -> bytes:
    """Without text, which is mostly the names of ops and layers, and differs between processes."""
    digest = hashlib.sha256(repr((node.op, [tensor.number for tensor in node.inputs])).encode())
    for name, value in () if node.bodies or node.runs_once else sorted(node.definition.attr.items()):
        is_name = value.HasField("func") or value.tensor.dtype == tf.string or name == "message"
        digest.update(b"" if is_name else value.SerializeToString(deterministic=True))
    for value in (step.constants.get(tensor) for tensor in node.inputs):
        if value is not None and value.dtype not in (tf.resource, tf.variant):
            digest.update(tf.io.serialize_tensor(value).numpy())
    return digest.digest()[:8]


def of_step(step: Step) -> bytes:
    """With what its graphs return, and the text that it computes on."""
    digest = hashlib.sha256()
    for node in step.graph.walk():
        digest.update(of_node(step, node))
        digest.update(repr([[tensor.number for tensor in body.outputs] for body in node.bodies]).encode())
        if node.op == "Const" and node.outputs[0].dtype == tf.string and not _is_only_shown(step, node.outputs[0]):
            digest.update(node.definition.attr["value"].SerializeToString(deterministic=True))
    digest.update(repr([tensor.number for tensor in step.graph.outputs]).encode())
    return digest.digest()


def _is_only_shown(step: Step, text: Tensor) -> bool:
    return all(user.op in _SHOW_TEXT or user.runs_once for user in step.consumers.get(text, ()))
