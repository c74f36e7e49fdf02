"""Programs that look across the batch, keep state or draw random numbers, against Keras alone."""

import pytest

from tests.cases.methods import METHODS
from tests.cases.scenarios import SCENARIOS
from tests.support.alone import assert_as_alone

pytestmark = pytest.mark.usefixtures("threads")


@pytest.mark.parametrize("program", [*SCENARIOS, *(pytest.param(each, marks=pytest.mark.long) for each in METHODS)])
def test_a_program_gives_what_it_gives_alone(program, caplog):
    assert_as_alone(program)
    assert "driver alone" not in caplog.text
