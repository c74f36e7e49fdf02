"""For random shapes and splits, a function that is lowered for each replica gives what it gives alone."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.cases import ops
from tests.support import lowered, random_programs
from tests.support.tiers import quick

LENGTHS = st.lists(st.integers(0, 4), min_size=2, max_size=3).filter(lambda lengths: sum(lengths) > 1)
OPEN_AXES = st.sampled_from([(), (0,), (0, 1)])


def compiled(function, lengths, steps, open_axes, **options):
    random = np.random.RandomState(sum(lengths) + steps)
    x, ids = random.randn(sum(lengths), steps, 4), random.randint(5, size=(sum(lengths), steps))
    arrays = [x.astype("float32"), ids.astype("int32")]
    return lowered.Compiled(lowered.with_gradients(function, *ops.WEIGHTS), arrays, lengths, open_axes, **options)


@pytest.mark.parametrize("name", [*ops.BY_ROWS, *ops.ACROSS_ROWS])
@settings(max_examples=1)
@given(LENGTHS, st.integers(1, 4), OPEN_AXES)
@example([3, 0, 1], 4, ())
@example([0, 1, 4], 3, (0, 1))
def test_a_lowered_function_equals_the_function_alone(name, lengths, steps, open_axes):
    lowered.assert_as_alone(compiled({**ops.BY_ROWS, **ops.ACROSS_ROWS}[name], lengths, steps, open_axes))


@pytest.mark.parametrize("name", ops.BY_ROWS)
@pytest.mark.parametrize("open_axes", [(), (0,)])
def test_what_does_not_mix_rows_gathers_none(name, open_axes):
    assert compiled(ops.BY_ROWS[name], [4, 3], 3, open_axes).gathered() == []


@pytest.mark.parametrize("seed", [*range(4), *quick(range(4, 12)), 462])
def test_a_random_program(seed):
    assert random_programs.failure(seed) is None


@pytest.mark.parametrize("move", ["weights", "rows"])
@pytest.mark.parametrize("seed", quick(range(10), 0, 1))
def test_a_random_program_on_sharded_variables(seed, move):
    assert random_programs.failure(seed, move) is None
