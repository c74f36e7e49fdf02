"""Matrix products and convolutions."""

from __future__ import annotations

from typing import Hashable

from autodist_ray.compiler.rules.registry import SCALES, Signature, Site, linear, signature

linear(SCALES, "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum", slice(2))


@signature("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _product(site: Site) -> Signature:
    flags = ("transpose_a", "transpose_b") if site.node.op == "MatMul" else ("adj_x", "adj_y")
    inputs: list[list[Hashable]] = []
    for index, (flag, labels) in enumerate(zip(flags, ("ik", "kj"))):
        inputs.append([*range(2 - site.rank(index), 0), *(labels[::-1] if site.attrs[flag].b else labels)])
    stacked = range(2 - max(map(len, inputs)), 0)
    return Signature(inputs, [[*stacked, "i", "j"]], broadcasts=bool(stacked), is_costly=True)


@signature("Einsum")
def _einsum(site: Site) -> Signature:
    terms, result = site.attrs["equation"].s.decode().split("->")
    covered = [site.rank(index) - len(term.replace("...", "")) for index, term in enumerate(terms.split(","))]

    def labels(term: str, count: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(range(-count, 0) if dots else ()), *after]

    inputs = list(map(labels, terms.split(","), covered))
    return Signature(inputs, [labels(result, max(covered))], broadcasts=True, is_costly=True)


def _batch(rank: int) -> list[int | None]:
    return [0, *[None] * (rank - 1)]


def _image_rank(site: Site) -> int:
    return 5 if "3D" in site.node.op else 4


@signature("Conv2D Conv3D DepthwiseConv2dNative Dilation2D")
def _convolution(site: Site) -> Signature | None:
    labels = _batch(_image_rank(site))
    # On no rows, oneDNN gives a result with the shape of the input.
    return Signature([labels], [labels], is_costly=True, needs_rows=True) if site.rank() == len(labels) else None


@signature("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def _input_gradient(site: Site) -> Signature | None:
    labels, dims = _batch(_image_rank(site)), site.sizes(0)
    if len(dims) != len(labels):
        return None
    return Signature([(), (), labels], [labels], shapes={0: labels}, dims=[dims], is_costly=True, needs_rows=True)


@signature("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(site: Site) -> Signature:
    labels = _batch(_image_rank(site))
    sizes = site.inputs[1].value
    dims = [None if sizes is None else sizes.tolist()]
    return Signature([labels, (), labels], [[None] * len(labels)], dims=dims, needs_rows=True)


@signature("SparseTensorDenseMatMul")
def _sparse_product(site: Site) -> Signature:
    """A sum over the entries of the sparse matrix."""
    height = site.sizes(2)[site.attrs["adjoint_a"].b]
    return Signature([("entry", None), ["entry"]], [(None, None)], dims=[(height, None)])
