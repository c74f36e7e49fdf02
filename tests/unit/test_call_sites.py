"""A call need not wait only where the script's source shows that nothing could tell."""

import inspect
import linecache
import textwrap

import hypothesis
import hypothesis.strategies as st
import pytest
import tensorflow as tf

from autodist_ray.compat.functions import FunctionCall
from autodist_ray.driver.distribute.loops import call_sites
from autodist_ray.driver.distribute.loops.later import Later

SHOWN = [
    "float(loss)",
    "loss.numpy()",
    "f'{loss:.2f}'",
    "'%.2f' % loss",
    "'%d %s' % (1, loss)",
    "'{:.1f}'.format(loss)",
    "str(loss)",
    "int(loss)",
    "f'{loss!r}'",
]
USED = ["loss + 1", "[loss]", "loss.shape", "tf.identity(loss)", "max(loss, 0)", "(lambda: loss)()", "loss > 1"]


def waits(source, structure=None, has_source=True):
    """Runs it with a `step` that answers for its own call."""
    answers, source = [], textwrap.dedent(source)
    structure = tf.constant(1.5) if structure is None else structure
    name = f"/script-{hash(source)}-{has_source}.py"
    linecache.cache[name] = (len(source), None, source.splitlines(True) * has_source, name)

    def step(*_):
        call = FunctionCall(step, ((), {}), 0, inspect.currentframe().f_back)
        answers.append(not call_sites.need_not_wait(call, structure))
        return structure

    exec(compile(source, name, "exec"), {"step": step, "tf": tf, "kept": []})
    return answers[0]


@pytest.mark.parametrize(
    "source",
    [
        "step()",
        "for _ in [0]:\n    step(\n        1,\n    )",
        "loss = step()\ndef other():\n    loss = 2\n    return loss + 1",
        "try:\n    step()\nexcept KeyboardInterrupt:\n    pass\nfinally:\n    pass",
    ],
)
def test_these_need_not_wait(source):
    assert not waits(source)


@pytest.mark.parametrize(
    "source",
    [
        "kept.append(step())",
        "kept.extend(map(step, [1]))",
        "step(step())",
        "total = 0\ntotal += step()",
        "loss = step()\nloss += 1",
        "kept[:] = [0]; kept[0] = step()",
        "def f():\n    return step()\nf()",
        "def f():\n    loss = step()\n    return loss\nf()",
        "def f():\n    global loss\n    loss = step()\nf()",
        "loss = step()\ndef other():\n    return loss + 1",
        "try:\n    step()\nexcept Exception:\n    pass",
        "def f():\n    step()\ntry:\n    f()\nexcept ValueError:\n    pass",
        "import contextlib\nwith contextlib.suppress(ValueError):\n    step()",
    ],
)
def test_these_wait(source):
    assert waits(source)


def test_with_no_source_or_a_nested_result_it_waits():
    pair = (tf.constant(1.0), tf.constant(2.0))
    assert waits("step(0)", has_source=False)
    assert waits("logs = step()\nprint(logs)", {"loss": pair[0]})
    assert not waits("a, b = step()\nfloat(a)", pair)


@hypothesis.given(st.lists(st.sampled_from(SHOWN + USED), max_size=4), st.booleans())
def test_a_name_may_only_be_shown(uses, in_a_function):
    lines = ["loss = step()", *uses]
    source = "\n".join(["def f():", *(f"    {line}" for line in lines), "f()"] if in_a_function else lines)
    assert waits(source) == any(use in USED for use in uses)


@pytest.mark.parametrize("use", SHOWN)
def test_the_stand_in_shows_as_the_tensor(use):
    tensor = tf.constant(2.75)
    assert eval(use, {"loss": Later(lambda: [None, tensor], 1)}) == eval(use, {"loss": tensor})
