"""`ShardedEmbedding` in plain Keras, its first rows, and tables that lie in files."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray.checkpoint import files, mapped, state
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.compat.keras_internals import raw
from autodist_ray.errors import ConfigError
from autodist_ray.layers import ShardedEmbedding
from autodist_ray.model import tables
from autodist_ray.protocol.first_rows import FirstRows

IDS = tf.ragged.constant([[3, 0, -1], [], [7]])


def built(*arguments, **options):
    layer = ShardedEmbedding(*arguments, **options)
    layer.build()
    return layer


@pytest.mark.parametrize("ids", [IDS, IDS.to_sparse(), IDS.to_tensor(), tf.cast(IDS.to_tensor(), "float32")])
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_it_gives_what_an_embedding_gives(ids, policy):
    ours = built(9, 4, mask_zero=True, dtype=policy)
    theirs = keras.layers.Embedding(9, 4, weights=ours.get_weights(), dtype=policy)
    dense = lambda tensor: np.float32(keras.ops.convert_to_tensor(tensor, ragged=False, sparse=False))
    assert (type(ours(ids)), ours(ids).dtype) == (type(theirs(ids)), theirs(ids).dtype)
    np.testing.assert_equal(dense(ours(ids)), dense(theirs(ids)))
    np.testing.assert_equal(dense(ours.compute_mask(ids)), dense(ids) != 0)


def test_it_can_be_frozen_before_it_is_built_and_thawed_after():
    model = keras.Sequential([keras.Input([2], dtype="int32"), ShardedEmbedding(9, 4, trainable=False)])
    assert model.trainable_weights == []
    model.layers[0].trainable = True
    assert [each.shape for each in model.trainable_weights] == [(9, 4)]


def test_it_is_saved_and_loaded_with_a_model(tmp_path):
    settings = {"mask_zero": True, "seed": 2, "sparse_updates": True}
    model = keras.Sequential([keras.Input([2], dtype="int32"), ShardedEmbedding(9, 4, "he_normal", **settings)])
    model.compile("adam", "mse")
    model.fit(np.int32([[1, 2]]), np.ones([1, 2, 4]), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].get_config() == model.layers[0].get_config()
    assert {name: getattr(loaded.layers[0], name) for name in settings} == settings
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


@pytest.mark.parametrize(
    "initializer",
    [
        keras.initializers.RandomUniform(-1, 3, seed=0),
        keras.initializers.RandomNormal(1, 2, seed=0),
        keras.initializers.TruncatedNormal(1, 2, seed=0),
        keras.initializers.GlorotUniform(0),
        keras.initializers.HeNormal(0),
        keras.initializers.VarianceScaling(2, "fan_out", "untruncated_normal", seed=0),
        keras.initializers.Constant(0.25),
        keras.initializers.Ones(),
    ],
)
def test_its_numbers_are_distributed_as_the_initializers(initializer):
    ours, theirs = built(3000, 16, initializer).embeddings.numpy(), np.asarray(initializer((3000, 16)))
    levels = [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]
    np.testing.assert_allclose(np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.06 * theirs.std())


@pytest.mark.parametrize("initializer", ["orthogonal", keras.initializers.Constant(np.eye(4)), lambda shape, dtype: 0])
def test_an_initializer_that_needs_the_whole_table_is_refused(initializer):
    with pytest.raises(ConfigError, match="makes each row by itself"):
        ShardedEmbedding(4, 4, initializer)


@settings(max_examples=25)
@given(
    st.sampled_from(["uniform", "truncated_normal"]), st.integers(0, 2**62), st.integers(0, 2500), st.integers(0, 1500)
)
def test_a_row_depends_only_on_the_seed_and_its_number(draw, seed, start, count):
    first_rows = FirstRows(draw, 0.0, 1.0, seed, 2, "float32")
    whole = first_rows.between(0, 4000)
    np.testing.assert_equal(first_rows.between(start, start + count), whole[start : start + count])
    np.testing.assert_equal(first_rows.at(np.array([[start, count]])), whole[[[start, count]], :])
    assert len(np.unique([*whole, *first_rows._replace(seed=seed + 1).between(0, 4000)], axis=0)) == 8000


@pytest.mark.parametrize(
    "use", [lambda model: model.get_weights(), lambda model: model.predict(np.int32([1]), verbose=0)]
)
def test_a_creator_leaves_the_table_unallocated_until_it_needs_all_of_it(use):
    whole = built(2000, 4, seed=5).embeddings.numpy()
    with tables.left_unallocated(tables.Purpose.CREATING):
        model = keras.Sequential([ShardedEmbedding(2000, 4, seed=5)])
        np.testing.assert_equal(model(np.int32([1999, 3])).numpy(), whole[[1999, 3]])
        assert tables.is_unallocated(raw(model.weights[0]))
        use(model)
    np.testing.assert_equal(model.get_weights()[0], whole)


@pytest.mark.parametrize("width", [1, 7, 1024])
def test_a_table_is_mapped_from_the_parts_of_its_checkpoint(tmp_path, monkeypatch, width):
    monkeypatch.setattr(mapped, "MAPPED_FROM_BYTES", 0)
    values = np.random.RandomState(0).rand(300_000 // width, width).astype("float32")
    entry = state.Entry("model/0", values.shape, "float32")
    stream = [[state.Block(entry.key, s.start, values[s.start : s.stop])] for (s,) in state.batches([entry], 333_333)]
    files.write(Folder.at(tmp_path), Header("builtin", 0, [entry], [], tables=[entry.key]), stream)
    table = files.Reader(tmp_path).tensors([entry.key])[entry.key]
    with open("/proc/self/maps") as maps:
        assert maps.read().count(str(tmp_path)) == len(stream)
    np.testing.assert_equal(np.asarray(table), values)
    table[...] = 0
    np.testing.assert_equal(np.asarray(files.Reader(tmp_path).tensors([entry.key])[entry.key]), values)
    np.testing.assert_equal(
        np.asarray(mapped.whole_tensors(stream, {entry.key: entry}, [entry.key])[entry.key]), values
    )
