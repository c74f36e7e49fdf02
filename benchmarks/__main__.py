"""Runs the benchmarks, and prints their tables."""

import argparse
import contextlib
import os
import sys
from unittest import mock

from benchmarks import testbed

testbed.enter_private_network()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from benchmarks import (  # noqa: E402
    accuracy,
    across,
    choosing,
    cores,
    defaults,
    dense_memory,
    distributing,
    earlier,
    fully_sharded,
    gpt2,
    growing,
    inputs,
    large,
    loops,
    on_the_driver,
    overheads,
    real,
    records,
    report,
    scale,
    snapshots,
    speed,
    watching,
)
from tests.support.cluster import SharedTeam  # noqa: E402

# These have runners of their own, as users do. The others reuse processes, to start sooner.
COLD = [
    real.real_models,
    real.repeated_rows,
    real.low_rank,
    cores.one_host,
    defaults.no_arguments,
    defaults.new_model,
    defaults.slow_host,
    defaults.decoding,
    records.records,
    growing.devices,
    growing.hosts,
    growing.dealing,
    defaults.predicting,
    loops.own_loop,
    on_the_driver.streamed,
    on_the_driver.table_on_the_driver,
    across.batch_statistics,
    earlier.against_a_commit,
    overheads.overheads,
    snapshots.snapshots,
    watching.watching,
    overheads.many_variables,
    overheads.fewer_hosts,
    scale.memory,
    dense_memory.dense_memory,
    dense_memory.table_with_snapshots,
    fully_sharded.sharded_memory,
    fully_sharded.sharded_speed,
    fully_sharded.sharded_large,
    gpt2.gpt2,
    large.large_table,
    large.larger_table,
    distributing.held_arrays,
]
SECTIONS = [
    speed.dense,
    speed.sparse,
    speed.table_read,
    scale.sharded_or_copied,
    scale.traffic,
    across.contrastive,
    scale.local_replicas,
    scale.sixty_four_hosts,
    inputs.restoring,
    distributing.distribute,
    distributing.second_fit,
    *COLD,
    accuracy.accuracy,
    choosing.auto,
    choosing.prediction,
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(each.__name__ for each in SECTIONS)}")
parser.add_argument("--publish", action="store_true", help="also rewrite their tables in docs/performance.md")
options = parser.parse_args()
by_name = {section.__name__: section for section in SECTIONS}
if not set(options.sections) <= set(by_name):
    parser.error(f"choose sections from {', '.join(by_name)}")

with contextlib.closing(testbed.Testbed()) as hosts:
    for name in options.sections or by_name:
        sharing = (
            contextlib.nullcontext()
            if by_name[name] in COLD
            else mock.patch("autodist_ray.driver.startup.Team", SharedTeam)
        )
        rows = []
        with sharing:
            for row in by_name[name](hosts):
                rows.append(row)
                print(report.markdown([row]).splitlines()[-1], file=sys.stderr, flush=True)
        SharedTeam.idle.clear()  # The next section may need their memory.
        print(f"\n{name}\n{report.markdown(rows)}", flush=True)
        if options.publish and rows:
            report.publish(name, rows)
