"""Ops that treat each of their leading slices by itself: pooling, resizing, transforms, linear algebra, sequences.

Most of their kernels are a vendor's, which may refuse a batch of no rows.
"""

from __future__ import annotations

from typing import Callable, Sequence

from autodist_ray.compiler.partition.placements import REPLICATED, SUMMED, Placement, Rows
from autodist_ray.compiler.partition.sizes import product
from autodist_ray.compiler.rules.idle import skipped_without_rows
from autodist_ray.compiler.rules.registry import Choice, NotKnown, Signature, Site, rule, signature
from autodist_ray.compiler.rules.signatures import along_input


def _first_axis(rank: int) -> list[int | None]:
    return [0, *[None] * (rank - 1)]


def _output_ranks(site: Site) -> list[int]:
    shapes = [tensor.shape for tensor in site.node.outputs]
    if None in shapes:
        raise NotKnown
    return [len(shape or ()) for shape in shapes]


def _by_first_axis(*batched: int) -> Callable[[Site], Signature]:
    """`batched` are the inputs that have the batch."""

    def of(site: Site) -> Signature:
        inputs = [_first_axis(site.rank(index)) if index in batched else () for index in range(len(site.inputs))]
        return Signature(inputs, list(map(_first_axis, _output_ranks(site))), needs_rows=True)

    return of


signature(
    """AvgPool AvgPool3D MaxPool MaxPoolV2 MaxPool3D LRN DepthToSpace SpaceToDepth ExtractImagePatches
    ExtractVolumePatches ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
    ScaleAndTranslate"""
)(_by_first_axis(0))
signature("ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad LowerBound UpperBound")(_by_first_axis(0, 1))
signature("MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad LRNGrad MaxPoolGradGrad MaxPool3DGradGrad")(_by_first_axis(0, 1, 2))


@signature("AvgPoolGrad AvgPool3DGrad")
def _average_gradient(site: Site) -> Signature:
    labels = _first_axis(site.rank(1))
    return Signature([(), labels], [labels], shapes={0: labels}, dims=[site.sizes(0)], needs_rows=True)


@signature("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _transform(site: Site) -> Signature:
    return Signature([_first_axis(4), _first_axis(2)], [_first_axis(4)], broadcasts=True, needs_rows=True)


def _before_last(count: int, operands: int = 1) -> Callable[[Site], Signature | None]:
    """For an op on the last `count` axes of its first few inputs."""

    def of(site: Site) -> Signature | None:
        leading = list(range(site.rank() - count))
        if any(site.rank(index) != site.rank() for index in range(operands)):
            return None
        outputs = [[*leading, *[None] * (rank - len(leading))] for rank in _output_ranks(site)]
        return Signature([[*leading, *[None] * count]] * operands, outputs, broadcasts=operands > 1, needs_rows=True)

    return of


signature("FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB")(_before_last(1))
signature(
    """FFT2D IFFT2D RFFT2D IRFFT2D Cholesky LogMatrixDeterminant MatrixBandPart MatrixDeterminant MatrixDiagPartV3
    MatrixInverse Qr"""
)(_before_last(2))
signature("MatrixSolve MatrixTriangularSolve")(_before_last(2, operands=2))
signature("FFT3D IFFT3D RFFT3D IRFFT3D AdjustContrastv2 AdjustHue AdjustSaturation")(_before_last(3))


@signature("MatrixDiagV3")
def _diagonals(site: Site) -> Signature:
    """One diagonal takes the input's last axis, and a band of them its last two."""
    (rank,) = _output_ranks(site)
    leading = list(range(rank - 2))
    return Signature([[*leading, *[None] * (site.rank() - len(leading))]], [[*leading, None, None]])


@signature("ReverseSequence")
def _reverse_sequence(site: Site) -> Signature:
    axes = site.axes(without=[site.attrs["seq_dim"].i])
    return Signature([axes, [axes[site.attrs["batch_dim"].i]]], [axes], dims=[site.dims()])


@rule("SpaceToBatchND BatchToSpaceND")
def _space_to_batch(site: Site) -> Choice | None:
    """Dilated convolutions stack several copies of the batch, and take them apart again."""
    rows, copies = site.rows(), product(site.ints(1))
    if rows is None or rows.axis or len(rows.layout.runs) != 1:
        return None
    (run,) = rows.layout.runs
    if site.node.op == "SpaceToBatchND":
        outer = run.outer * copies
    elif isinstance(run.outer, int) and isinstance(copies, int) and run.outer % copies == 0:
        outer = run.outer // copies
    else:
        return None
    output = Rows(0, type(rows.layout).of(run.base, outer, run.block))
    return Choice([rows, REPLICATED, REPLICATED], [output], dims=[[None] * site.rank()])


@rule("CudnnRNNV3 CudnnRNNBackpropV3")
def _cudnn(site: Site) -> Choice | None:
    """Each replica keeps its own scratch space from the forward op to the backward one, as if it were replicated."""
    labels = (None, 0, None) if site.attrs["time_major"].b else (0, None, None)
    # An LSTM has a second state. A GRU has a scalar in its place.
    state: Sequence[int | None] = labels if site.attrs["rnn_mode"].s == b"lstm" else ()
    inputs = [labels, labels, state, (), [0]]
    if site.node.op == "CudnnRNNBackpropV3":
        inputs += [labels, labels, state] * 2
    rows = site.rows()
    choice = along_input(site, Signature(inputs, [labels, labels, state], is_costly=True), 0)
    if rows is None or choice is None or site.attrs["dropout"].f:
        # The backward op must not be split unless the forward one was, so no other input may lead.
        return Choice([REPLICATED] * len(site.inputs), [REPLICATED] * len(site.node.outputs))
    outputs: list[Placement] = [each if isinstance(each, Rows) else REPLICATED for each in choice.outputs]
    if site.node.op == "CudnnRNNV3":
        choice = choice._replace(outputs=[*outputs, REPLICATED, REPLICATED], dims=[(*site.dims()[:2], None)])
    else:
        choice = choice._replace(outputs=[*outputs, SUMMED], dims=[facts.dims for facts in site.inputs[:4]])
    return skipped_without_rows(site, choice, rows.layout)
