"""Every layer, loss, reduction and metric of Keras, against Keras alone. `python -m tests.support.sweep` runs all.

Several cases share a model, each with its own branch and output. The last step of the epoch has 1 row, 1 and none.
With `--move weights` or `--move rows`, only the layers are run, under `FullySharded`.
"""

import argparse
import functools
import inspect
import sys
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, metrics, ops

from autodist_ray.strategy import FullySharded
from tests.support import alone

ROWS, BATCH, STEPS, CLASSES = 13, 11, 5, 4
REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", None]
# Only these may gather other replicas' rows.
MIX_ROWS = ("Circle", "CutMix", "MixUp", "Mosaic")
# Base classes, and wrappers of what is not Keras.
NOT_RUN = {"Layer", "Wrapper", "Loss", "Metric", "TFSMLayer", "FlaxLayer", "JaxLayer", "TorchModuleWrapper"}
ARGUMENTS = {
    **dict.fromkeys(["filters", "kernel_size", "units", "pool_size", "output_size", "n", "num_heads", "key_dim"], 2),
    **dict.fromkeys(["head_dim", "num_query_heads", "num_key_value_heads", "output_dim", "max_number"], 2),
    **dict.fromkeys(["factor", "rate", "stddev", "scale", "height_factor", "width_factor"], 0.3),
    **dict.fromkeys(["recall", "precision", "specificity", "sensitivity"], 0.5),
    **dict.fromkeys(["height", "width", "num_bins", "num_classes", "input_dim"], CLASSES),
    "activation": "tanh",
    "function": ops.tanh,
    "fn": losses.huber,
    "axes": -1,
    "dims": (2, 1),
    "target_shape": (-1,),
    "target_class_ids": [0, 2],
}
SPECIAL = {
    "EinsumDense": lambda: layers.EinsumDense("abc,cd->abd", (4, 2)),
    "InputLayer": layers.Identity,
    "SpectralNormalization": lambda: layers.SpectralNormalization(layers.Dense(2)),
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "BatchNormalization": layers.BatchNormalization,
    "CategoryEncoding": lambda: layers.CategoryEncoding(CLASSES, "count"),
    "Discretization": lambda: layers.Discretization([-1.0, 0.0, 1.0]),
    "IntegerLookup": lambda: layers.IntegerLookup(vocabulary=[3, 1]),
    "StringLookup": lambda: layers.StringLookup(vocabulary=["3", "1"]),
    "TextVectorization": lambda: layers.TextVectorization(vocabulary=["3", "1"], output_sequence_length=2),
    "Normalization": lambda: layers.Normalization(mean=1.0, variance=2.0),
    "MelSpectrogram": lambda: layers.MelSpectrogram(16, 8, num_mel_bins=3, sampling_rate=800),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram("real", 16, 8, window=None),
    "Pipeline": lambda: layers.Pipeline([layers.Rescaling(2.0)]),
    "ActivityRegularization": lambda: layers.ActivityRegularization(0.01, 0.02),
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(2)),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
    "RNN": lambda: layers.RNN(layers.SimpleRNNCell(2), return_sequences=True),
    "StackedRNNCells": lambda: layers.RNN(layers.StackedRNNCells([layers.GRUCell(2), layers.LSTMCell(2)])),
    # With their defaults, Keras takes minutes to trace these.
    "AugMix": lambda: layers.AugMix(num_chains=1, chain_depth=1, all_ops=False),
    "RandAugment": lambda: layers.RandAugment(num_ops=1),
    "Equalization": lambda: layers.Equalization(bins=8),
    "RandomPosterization": lambda: layers.RandomPosterization(4),
    "ContrastLimitedAdaptiveHistogramEqualization": lambda: layers.ContrastLimitedAdaptiveHistogramEqualization(
        tile_grid_size=(2, 2)
    ),
}
WEIGH_ELEMENTS = ("IoU", "BinaryIoU", "MeanIoU")
WHOLE_NUMBERS = ("Embedding", "ReversibleEmbedding", "CategoryEncoding", "Hashing", "HashedCrossing", "IntegerLookup")


class Case(NamedTuple):
    family: str
    name: str
    reduction: object = "mean"


def names_in(module, base):
    classes = [kind for kind in vars(module).values() if inspect.isclass(kind) and issubclass(kind, base)]
    return sorted({kind.__name__ for kind in classes} - NOT_RUN)


def make(module, name, /, **more):
    kind = getattr(module, name)
    wanted = [p for p in inspect.signature(kind).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return kind(**{p.name: ARGUMENTS[p.name] for p in wanted if p.default is p.empty}, **more)


def layer_branch(name, random):
    """An input, its values, and the output."""
    layer = SPECIAL.get(name, functools.partial(make, layers, name))()
    kind = getattr(layers, name)
    if name in WHOLE_NUMBERS or name in ("StringLookup", "TextVectorization"):
        values = random.randint(CLASSES, size=(ROWS, 1))
        values = values if name in WHOLE_NUMBERS else values.astype(str).astype(object)
        given = hidden = keras.Input([1], dtype="int64" if name in WHOLE_NUMBERS else "string")
    else:
        axes = next((n for n in (1, 2, 3) if f"{n}D" in name), 1) + ("ConvLSTM" in name)
        shape = (6, 6, 3) if "image_preprocessing" in kind.__module__ else (4,) * (axes + 1)
        shape = {"RepeatVector": (4,), "MelSpectrogram": (32,), "STFTSpectrogram": (32, 1)}.get(name, shape)
        values, given = random.rand(ROWS, *shape).astype("float32"), keras.Input(shape)
        # Something to train before it, but for layers that round their input.
        is_rounding = "preprocessing" in kind.__module__ and name not in (
            "Resizing",
            "CenterCrop",
            "Rescaling",
            "Normalization",
        )
        hidden = given if is_rounding else layers.Dense(shape[-1], "tanh")(given)
    layer = layers.RNN(layer) if name.endswith("Cell") else layer
    if ("Attention" in name and "Head" not in name and "Query" not in name) or "merging" in kind.__module__:
        hidden = layer([hidden, ops.square(hidden)])
    else:
        hidden = (
            layer(hidden, hidden)
            if "Attention" in name
            else layer((hidden, hidden) if name == "HashedCrossing" else hidden)
        )
    return given, values, layers.Dense(1)(ops.tanh(layers.Flatten()(ops.cast(hidden, "float32"))))


def scored_branch(case, random):
    """An input, its values, the output, targets and weights. Every second token row is masked and weighted."""
    by_row = any(
        word in case.name for word in ("Circle", "Score", "IoU", "Correlation", "TopK", "AUC", "Dice", "Tversky", "CTC")
    )
    masks = not by_row and case.reduction != "mean"
    values = random.randint(1, 9, (ROWS, STEPS)) * (np.arange(STEPS) < random.randint(1, STEPS + 1, (ROWS, 1)))
    given = keras.Input([STEPS], dtype="int64")
    hidden = layers.Embedding(9, 3, keras.initializers.RandomNormal(stddev=1), mask_zero=masks)(given)
    hidden = layers.Flatten()(hidden) if by_row and case.name != "CTC" else hidden
    output = layers.Dense(CLASSES, "softmax")(hidden)
    labels = random.randint(CLASSES, size=(ROWS, *output.shape[1:-1]))
    targets = np.eye(CLASSES, dtype="float32")[labels]
    if case.name == "CTC":
        targets = random.randint(1, CLASSES, (ROWS, 2))
    elif "Sparse" in case.name or case.name in ("Circle", "CategoricalGeneralizedCrossEntropy"):
        targets = labels
    is_weighted = case.name not in ("Dice", "Tversky", "CTC") and (case.family == "metric" or case.reduction != "mean")
    weighed = targets if case.name in WEIGH_ELEMENTS else labels
    return given, values, output, targets, np.float32(random.uniform(0, 2, weighed.shape)) if is_weighted else None


class _OfPredictions(keras.Metric):
    """For the metrics that take one value."""

    def __init__(self, inner):
        super().__init__(name=inner.name)
        self.inner = inner

    def update_state(self, y, predicted, sample_weight=None):
        self.inner.update_state(predicted[..., 0], sample_weight)

    def result(self):
        return self.inner.result()


def build(cases):
    """A compiled model, and its data."""
    random, inputs, outputs, x, y, weights, loss, scores = np.random.RandomState(0), *({} for _ in range(7))
    for case in cases:
        key = f"{case.name}_{case.reduction}"
        if case.family == "layer":
            inputs[key], x[key], outputs[key] = layer_branch(case.name, random)
            y[key], weights[key], loss[key] = random.randn(ROWS, 1).astype("float32"), None, "mse"
            continue
        inputs[key], x[key], outputs[key], y[key], weights[key] = scored_branch(case, random)
        if case.family == "loss":
            loss[key] = make(losses, case.name, reduction=case.reduction)
        else:
            metric = make(metrics, case.name, name="metric")
            scores[key] = [_OfPredictions(metric) if case.name in ("Mean", "Sum") else metric]
            loss[key] = "sparse_categorical_crossentropy" if "Sparse" in case.name else "mse"
            if case.name in WEIGH_ELEMENTS:
                loss[key] = lambda y, predicted: ops.square(y - predicted)
    for key, given in inputs.items():
        given.name = key
    model = keras.Model(inputs, outputs)
    # Percentage errors are in the hundreds of millions where a target is 0.
    scales = {key: 1e-9 if "Percentage" in key and not scores else 1.0 for key in loss}
    model.compile(keras.optimizers.SGD(0.03), loss, loss_weights=scales, weighted_metrics=scores or None)
    return model, (x, y, weights)


def groups():
    """Cases that can share a model. Keras cannot add up unreduced losses of different shapes."""
    every = [[Case("layer", name) for name in names_in(layers, keras.Layer)]]
    every.append([Case("metric", name, "masked") for name in names_in(metrics, keras.Metric)])
    every += [[Case("loss", name, reduction) for name in names_in(losses, keras.Loss)] for reduction in REDUCTIONS]
    found = []
    for cases in every:
        for mixes_rows in (False, True):
            own = [case for case in cases if (case.name in MIX_ROWS) == mixes_rows]
            single = [case for case in own if case.reduction is None and case.name in ("CTC", "Dice", "Tversky")]
            own, size = [case for case in own if case not in single], 12
            found += [[case] for case in single] + [own[start : start + size] for start in range(0, len(own), size)]
    return found


def failures(cases, move=None):
    """What differs from Keras, and the ops whose rows are gathered for no reason."""

    def program(random):
        model, data = build(cases)
        batches = tf.data.Dataset.from_tensor_slices(data).batch(BATCH)
        return model, model.fit(batches, shuffle=False, verbose=0).history

    expected = alone.outcome(program)
    with alone.block(move and FullySharded(move, min_bytes=0)) as distribution:
        found = alone.outcome(program)
        exchanges = distribution._session.programs[0].supervisor.run.description.step.exchanges
    # No other size is a multiple of the batch's.
    of_rows = [each for each in exchanges if each.kind == "rows" or (each.nbytes or 0) % BATCH == 0]
    wrong = [] if cases[0].name in MIX_ROWS else [f"exchanges {each.kind} of {each.name}" for each in of_rows]
    try:
        alone.assert_close(found, expected, tolerance=2e-5)
    except AssertionError as error:
        wrong.append(str(error))
    return wrong


def main(numbers, move):
    failed = 0
    for number, group in enumerate(groups()):
        if (number in numbers or not numbers) and (group[0].family == "layer" or not move):
            try:
                wrong = failures(group, move)
            except Exception as error:
                wrong = [f"{type(error).__name__}: {error}"]
            failed += bool(wrong)
            names = ", ".join(case.name for case in group)
            print(f"{number}: {group[0].reduction}: {names}: {f'FAILED {wrong}' if wrong else 'equal'}", flush=True)
    return failed


if __name__ == "__main__":
    import tests.conftest  # noqa: F401
    from tests.support.threads import in_threads

    parser = argparse.ArgumentParser()
    parser.add_argument("numbers", type=int, nargs="*")
    parser.add_argument("--move", choices=["weights", "rows"])
    with in_threads():
        sys.exit(main(**vars(parser.parse_args())))
