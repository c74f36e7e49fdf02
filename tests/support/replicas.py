"""Reads the variables of every replica where they live. `get_model()` reads only one copy of each."""

import sys

import numpy as np
import ray

_watched = {}


def watch(context, variables):
    """Call it in `model_creator`. Rank 0 of a later trainer takes the place of an earlier one."""
    _watched[context.rank] = list(variables)


def _read(ranks):
    return {rank: [np.array(variable.numpy()) for variable in _watched[rank]] for rank in ranks}


def values_by_rank(trainer):
    team, name = trainer._supervisor.run.team, __name__
    found = ray.get(
        [
            runner.__ray_call__.remote(lambda _, ranks=ranks: sys.modules[name]._read(ranks))
            for runner, ranks in zip(team.runners, team.ranks)
            if ranks
        ]
    )
    return {rank: values for host in found for rank, values in host.items()}


def assert_all_hold(trainer, variables):
    """Every replica has the bits of `variables`, but for tables that live only on their owners."""
    by_rank = values_by_rank(trainer)
    assert sorted(by_rank) == list(range(len(trainer.strategy.graph_config.replicas)))
    for rank, held in by_rank.items():
        assert any(values.size for values in held)
        for values, variable in zip(held, variables, strict=True):
            if values.size:
                np.testing.assert_array_equal(values, variable.numpy(), err_msg=f"{variable.name} on rank {rank}")
