"""What needs packages that the main environment cannot have: keras-hub, and Orbax with its JAX."""

import re
import string

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import Predictor, TFTrainer
from autodist_ray.strategy import AllReduce, FullySharded
from tests.integration.test_callbacks import NEEDS_JAX, assert_as_in_keras
from tests.support.alone import assert_as_alone
from tests.support.cluster import ROOT, run_python
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("shared_runners")
WORDS = "good bad fine dull film plot".split()
LINES = [" ".join(np.random.RandomState(at).choice(WORDS, 1 + at % 4)) for at in range(22)]
LABELS = np.int32(["good" in line for line in LINES])


def classifier():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(keras_hub.models.BertTokenizer(vocabulary), 8)
    backbone = keras_hub.models.BertBackbone(len(vocabulary), 1, 2, 8, 16, dropout=0.0, max_sequence_length=8)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return model


def test_a_task_takes_raw_text_inside_distribute():
    def program(random):
        model = classifier()
        history = model.fit(tf.constant(LINES), LABELS, 6, epochs=2, validation_split=0.2, shuffle=False, verbose=0)
        return model, history.history, model.evaluate(LINES, LABELS, verbose=0), model.predict(LINES, verbose=0)

    assert_as_alone(program)


@pytest.mark.long
@pytest.mark.parametrize("uses_lora", [False, True])
def test_a_language_model_is_sharded_from_its_preset(tmp_path, uses_lora):
    def program(random):
        backbone = keras_hub.models.Backbone.from_preset(str(tmp_path))
        if uses_lora:
            backbone.enable_lora(2)
        model = keras_hub.models.GPT2CausalLM(backbone)
        loss = keras.losses.SparseCategoricalCrossentropy(True)
        model.compile(keras.optimizers.AdamW(epsilon=1e-3), loss, jit_compile=False)
        words = random.randint(23, size=(12, 7), dtype="int32")
        x = {"token_ids": words[:, :-1], "padding_mask": words[:, :-1] > 2}
        return model.fit(x, words[:, 1:], batch_size=5, shuffle=False, verbose=0).history, model

    keras_hub.models.GPT2Backbone(23, 1, 2, 12, 24, max_sequence_length=6).save_to_preset(str(tmp_path))
    assert_as_alone(program, FullySharded(min_bytes=0))


@pytest.mark.long
def test_a_trainer_and_a_predictor_run_a_tasks_preprocessor():
    batches = lambda size: tf.data.Dataset.from_tensor_slices((LINES, LABELS)).batch(size)
    with TFTrainer(AllReduce(), None, classifier, lambda: batches(3), scaling_config=on_cpus(1, 1)) as trainer:
        alone = trainer.get_model()
        result = trainer.fit(2, verbose=False)
    history = alone.fit(batches(6), epochs=2, shuffle=False, verbose=0).history
    assert list(result.metrics_dataframe["loss"]) == pytest.approx(history["loss"], abs=1e-5)
    predicted = Predictor(result.checkpoint, classifier)({"text": np.array(LINES)})["predictions"]
    np.testing.assert_allclose(predicted, alone.predict(LINES, verbose=0), atol=1e-5)


@pytest.mark.long
def test_orbax_saves_as_in_keras(tmp_path):
    assert_as_in_keras(NEEDS_JAX, tmp_path)


@pytest.mark.long
def test_the_gpt2_example_fine_tunes_a_preset_on_raw_text(tmp_path):
    # A byte-pair tokenizer writes a space as "Ġ".
    letters = ["<|endoftext|>", "Ġ", *string.ascii_letters, *string.digits, *string.punctuation, "th"]
    tokenizer = keras_hub.models.GPT2Tokenizer({letter: at for at, letter in enumerate(letters)}, ["t h"])
    # It is wide enough for FullySharded to shard its larger kernels.
    backbone = keras_hub.models.GPT2Backbone(len(letters), 1, 2, 256, 2048, max_sequence_length=32)
    model = keras_hub.models.GPT2CausalLM(backbone, keras_hub.models.GPT2CausalLMPreprocessor(tokenizer))
    model.save_to_preset(str(tmp_path / "preset"))
    weights = tmp_path / "tuned.weights.h5"
    options = ["--preset", tmp_path / "preset", "--steps", "6", "--weights", weights]

    printed = run_python(ROOT / "examples/fine_tune_gpt2.py", *options)

    before, after = map(float, re.findall(r"loss (?:before|after) (\S+)", printed))
    assert after < before
    first_values = model.get_weights()
    model.load_weights(weights)
    assert not any(
        np.array_equal(first, tuned) for first, tuned in zip(first_values, model.get_weights()) if first.ndim > 1
    )
