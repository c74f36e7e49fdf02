"""The moving averages that a compiled model's optimizer keeps with `use_ema`, which Keras's `fit` ends with."""

from __future__ import annotations

from typing import Iterable, Iterator

from autodist_ray.checkpoint.state import Block
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state import state_io
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.protocol.engine import StateEngine


def prefixes(run: Run) -> tuple[str, ...]:
    """Of their keys in the state."""
    optimizers = run.description.step.optimizers if run.description.is_compiled else ()
    return tuple(f"optimizer/{index}/slot/0/" for index, info in enumerate(optimizers) if info.keeps_averages)


def adopt(supervisor: Supervisor) -> bool:
    """Make them the weights. Returns whether there are any."""
    has_any = bool(prefixes(supervisor.run))
    if has_any:
        supervisor.change(_CopyToWeights())
    return has_any


class _CopyToWeights:
    """A `Change`. The values go from host to host."""

    nbytes = 0

    def apply(self, run: Run) -> None:
        routes, wanted = state_io.routes(run), prefixes(run)
        for spans in routes.batches(entry for entry in state_io.entries(run) if entry.key.startswith(wanted)):
            keys, calls = {s.entry.key: _weight_key(s.entry.key) for s in spans}, state_io.set_aside(run, spans)
            holders = routes.holders([s._replace(entry=s.entry._replace(key=keys[s.entry.key])) for s in spans])
            writes = [run.team.submit(index, StateEngine.write_as, keys, calls[-1].value) for index in holders]
            run.team.gather([*calls, *writes])


def in_place_of_weights(run: Run, stream: Iterable[list[Block]]) -> Iterator[list[Block]]:
    """The state as `adopt` would leave it."""
    wanted = prefixes(run)
    replaced = {_weight_key(entry.key) for entry in state_io.entries(run) if entry.key.startswith(wanted)}
    for blocks in stream:
        copies = [block._replace(key=_weight_key(block.key)) for block in blocks if block.key.startswith(wanted)]
        yield [block for block in blocks if block.key not in replaced] + copies


def _weight_key(key: str) -> str:
    return f"model/{key.rpartition('/')[2]}"
