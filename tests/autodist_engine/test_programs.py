"""Whole AutoDist programs, through `autodist_ray.run` and `autodist-ray run`."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf
from autodist.strategy import PS, AllReduce, PartitionedAR, PartitionedPS

import autodist_ray
from autodist_ray.errors import TrainingError, UnsupportedError
from tests.cases import programs
from tests.support.cluster import HOSTS, ROOT, everything_is_free, run_python
from tests.support.layouts import on_cpus
from tests.support.manual import program_of

pytestmark = pytest.mark.usefixtures("cluster")


def run(main, builder, timeout_s=120):
    """The chief's result, then the other host's."""
    return list(autodist_ray.run(main, builder, on_cpus(1, 1), {"timeout_s": timeout_s}).values())


@pytest.mark.parametrize("builder", [AllReduce(), PS(local_proxy_variable=True)])
def test_feeds_a_common_start_and_the_chief_checks(builder):
    (start, end, on_chief), (other_start, other_end, elsewhere) = run(programs.feeds, builder)
    np.testing.assert_equal(other_start, start)
    np.testing.assert_allclose([end, other_end], [programs.descend(start)] * 2, atol=1e-5)
    assert (on_chief, elsewhere) == ((True,) * 4, (False,) * 4)


@pytest.mark.long
def test_dataset_iterator_and_while_loop():
    expected = programs.descend([1] * 4, rows=lambda x, y, step: (x[2 * step :][:2], y[2 * step :][:2]))
    np.testing.assert_allclose(run(programs.iterator_and_while_loop, PS()), [expected] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("main", "builder"), [(programs.function, PS()), (programs.keras_fit, AllReduce()), (programs.keras_fit, PS())]
)
@pytest.mark.long
def test_function_and_keras_fit(main, builder):
    w = programs.descend([1] * 4)
    expected = [np.mean((x @ w - y) ** 2) for x, y in map(programs.host_rows, (True, False))]
    assert run(main, builder) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("builder", [PS(), AllReduce()])
@pytest.mark.long
def test_a_metric_counts_every_batch_on_every_host(builder):
    for reported, true in run(programs.keras_accuracy, builder):
        assert reported == pytest.approx([true] * 5)


@pytest.mark.long
def test_the_staleness_case_finds_all_that_a_real_autodist_has(tmp_path):
    (tmp_path / "hosts.yml").write_text("nodes:\n- address: localhost\n  chief: true\n  cpus: [0]\n")
    real = run_python("-c", "import autodist; print('HAS', *vars(autodist.AutoDist('hosts.yml')))", cwd=tmp_path)
    results = autodist_ray.run(programs.running_ahead(tmp_path), PS(staleness=2), on_cpus(1, 1), {"timeout_s": 30})
    for number, (host, (is_chief, tasks, address, attributes)) in enumerate(results.items()):
        assert (is_chief, tasks, address) == (number == 0, 2, host)
        assert set(re.search("HAS (.*)", real)[1].split()) <= set(attributes)


IMPORTS_THEIRS_FIRST = """
import sys
assert not any(name.startswith("autodist_ray") for name in sys.modules)
from autodist.strategy import PS
import autodist_ray
from tests.cases import programs
print("RESULT", *autodist_ray.run(programs.function, PS(), {"num_hosts": 1}).values())
"""


@pytest.mark.long
def test_a_script_may_import_autodist_first(cluster, tmp_path):
    (tmp_path / "script.py").write_text(IMPORTS_THEIRS_FIRST)
    output = run_python("script.py", cwd=tmp_path, env={"RAY_ADDRESS": cluster.address, "PYTHONPATH": str(ROOT)})
    x, y = programs.host_rows(True)
    w = programs.descend([1] * 4, rows=lambda *_: (x, y))
    assert float(re.search("RESULT (.*)", output)[1]) == pytest.approx(np.mean((x @ w - y) ** 2), abs=1e-5)


@pytest.mark.long
def test_saving_on_the_chief_only(tmp_path):
    ends = run(programs.saving(str(tmp_path)), AllReduce())
    np.testing.assert_allclose(ends, [programs.descend([1] * 4, programs.STEPS + 1)] * 2, atol=1e-5)
    np.testing.assert_allclose(
        tf.train.load_variable(str(tmp_path / "model"), "w"), programs.descend([1] * 4), atol=1e-5
    )


def test_an_embedding_on_one_host_is_exact(caplog):
    (applied,) = autodist_ray.run(programs.embedding, PS(), on_cpus(2)).values()
    assert applied.tolist() == [1, 1, 0, 0, 0, 0]
    assert "will not train" not in caplog.text


@pytest.mark.parametrize(
    ("builder", "applied", "cause"),
    [
        (PS(), [1, 1, 0, 0, 0, 1], "divided only by the hosts that touched it"),
        (AllReduce(), [1, 2, 0, 0, 0, 1], "sums rows"),
        (PartitionedPS(), [1, 1, 1, 0, 1, 1], "wrong parts"),
    ],
)
@pytest.mark.long
def test_wrong_sparse_arithmetic_is_confirmed_and_warned_of_once(caplog, builder, applied, cause):
    """The mean gradient is [0.5, 1, 0, 0, 0, 0.5]."""
    assert run(programs.embedding, builder)[0].tolist() == applied
    assert len(re.findall(f"for table:0, .*{cause}.*built-in engine", caplog.text)) == 1


def unguarded(main, autodist):
    from autodist_ray.autodist_engine import faults

    faults.review = lambda *arguments: None
    return main(autodist)


@pytest.mark.parametrize(
    ("main", "builder", "refusal", "otherwise"),
    [
        (programs.batch_normalization, PS(), "hangs on BatchNormalization.*gamma", "timed out"),
        (programs.embedding, PartitionedAR(), "crashes .* table:0", "Shape mismatch|timed out"),
        (functools.partial(programs.embedding, static=True), AllReduce(), "crashes .* table:0", "incompatible shapes"),
    ],
)
@pytest.mark.long
def test_known_hangs_and_crashes_are_refused_and_real(main, builder, refusal, otherwise):
    with pytest.raises(UnsupportedError, match=refusal):
        run(main, builder)
    with pytest.raises(TrainingError, match=otherwise):
        run(functools.partial(unguarded, main), builder, timeout_s=5)
    assert everything_is_free()


SCRIPT = """
import os, sys
import tensorflow as tf
from autodist import AutoDist
from autodist.autodist import IS_AUTODIST_CHIEF
from autodist.strategy import AllReduce
import sibling
from autodist_ray import is_chief

spec = os.path.join(os.path.dirname(__file__), "hosts.yml")
autodist = AutoDist(spec, AllReduce())
with tf.Graph().as_default(), autodist.scope():
    w = tf.Variable(0.0)
    gradient = tf.constant(sibling.slope(IS_AUTODIST_CHIEF)) + 0 * w
    train_op = tf.keras.optimizers.SGD(1.0).apply_gradients([(gradient, w)])
    session = autodist.create_distributed_session()
    session.run(train_op)
    print("w", session.run(w), "chief", IS_AUTODIST_CHIEF, is_chief(), open(spec).read(6), flush=True)
    session.run(train_op)
if not IS_AUTODIST_CHIEF:
    sys.exit(int(sys.argv[1]))
"""
# Deletes the files once they are packed, so that no host can find them on the disk.
COMMAND = """
import os, sys
from autodist_ray.api import cli, launch
start = launch._on_every_host
launch._on_every_host = lambda *arguments: [*map(os.remove, os.listdir()), start(*arguments)]
sys.exit(cli.main())
"""


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--hosts-from-ray"], 7)])
def test_an_unedited_script(cluster, tmp_path, flags, status):
    first, second = ("10.9.9.1", "10.9.9.2") if flags else HOSTS[:2]
    (tmp_path / "hosts.yml").write_text(
        f"nodes:\n- address: {first}\n  ssh_config: key\n- address: {second}\n  chief: true\n"
    )
    (tmp_path / "sibling.py").write_text("def slope(chief):\n    return 1.0 if chief else 3.0\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    words = ["run", "--address", cluster.address, *flags, "script.py", status]
    output = run_python("-c", COMMAND, *words, cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"}, status=status)
    printed = dict(re.findall(r"^\[(\S+)\] w -2.0 chief (True True|False False) nodes:$", output, re.MULTILINE))
    assert sorted(printed) == list(HOSTS[:2])
    assert sorted(printed.values()) == ["False False", "True True"]
    assert flags or printed[second] == "True True"


@pytest.mark.long
def test_the_manuals_program(cluster, tmp_path):
    output = run_python(program_of("from-autodist", tmp_path), env={"RAY_ADDRESS": cluster.address})
    assert sorted(re.findall(r"'([\d.]+)': 2\.99", output)) == ["127.0.0.2", "127.0.0.3"], output
