"""Tells how many rows the hosts have trained on, by their own count, and whether a step ran on the driver.

As a program, it is `autodist-ray` with that said at the end.
"""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import ray

from autodist_ray.api import cli


@dataclass
class Seen:
    rows: Counter = field(default_factory=Counter)
    """By rank."""
    programs: int = 0
    steps_on_driver: int = 0
    evaluations: int = 0
    """Steps that do not train, by the hosts' count."""
    evaluations_on_driver: int = 0


@contextlib.contextmanager
def witnessed():
    """Open it before the block."""
    from autodist_ray.driver.distribute.loops import calls, kinds
    from autodist_ray.driver.distribute.program import Program

    seen, divert, run = Seen(), calls.divert, Program.run
    ended = set()

    def counting(end):
        def counted(program):
            seen.programs += program not in ended
            ended.add(program)
            if program.is_alive:
                team = program.supervisor.run.team
                team._address()
                for progress in (each for runner in team.runners for each in ray.get(runner.progress.remote())):
                    seen.rows[progress.rank] += progress.rows
            end(program)

        return counted

    def running(program, batches, first=0):
        outcome = run(program, batches, first)
        seen.evaluations += outcome.steps if batches.step.how else 0
        return outcome

    def diverting(concrete, inputs, call, here):
        def counted():
            kind = kinds.kind_of(concrete)
            seen.steps_on_driver += kind.trains
            seen.evaluations_on_driver += bool(kind.weights) and not kind.trains
            return here()

        return divert(concrete, inputs, call, counted)

    patches = {"close": counting(Program.close), "free_hosts": counting(Program.free_hosts), "run": running}
    with mock.patch.multiple(Program, **patches), mock.patch.object(calls, "divert", diverting):
        yield seen


def on_the_hosts(program, *arguments, **options):
    from tests.support.alone import assert_close, block, outcome

    expected = outcome(program)
    with witnessed() as seen, block(*arguments, **options):
        ours = outcome(program)
    assert_close(ours, expected)
    assert not seen.steps_on_driver and len(seen.rows) == 3 and all(seen.rows.values()), seen
    return seen


if __name__ == "__main__":
    with witnessed() as result:
        status = cli.main()
    print(
        f"rows by rank: {[result.rows[rank] for rank in sorted(result.rows)]}; {result.steps_on_driver} on the driver"
    )
    sys.exit(status)
