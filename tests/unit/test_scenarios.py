"""Programs that look across the batch, keep state or draw random numbers, against Keras alone."""

import pytest

from tests.cases import scenarios
from tests.cases.methods import METHODS
from tests.support.alone import assert_as_alone
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("threads")
QUICK = (
    scenarios.contrastive,
    scenarios.dropout_and_noise,
    scenarios.draws_of_tf_random,
    scenarios.hardest_half,
    scenarios.class_centres_and_a_counter,
    scenarios.a_batch_size_in_the_code,
)


@pytest.mark.parametrize("program", quick([*scenarios.SCENARIOS, *METHODS], *QUICK))
def test_a_program_gives_what_it_gives_alone(program, caplog):
    assert_as_alone(program)
    assert "driver alone" not in caplog.text
