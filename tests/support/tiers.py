"""Which cases of a test `make test` runs. `make test-all` has the rest."""

import pytest


def quick(cases, *chosen):
    """The others are marked as long. A tuple holds several arguments."""
    as_long = lambda case: pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long)
    return [case if case in chosen else as_long(case) for case in cases]
