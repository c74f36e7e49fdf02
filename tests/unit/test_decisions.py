"""The engine's and the driver's pure decisions: where gradients go, where data goes on, and what a failure leads to."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray import strategy
from autodist_ray.checkpoint.state import Entry
from autodist_ray.driver.recovery.policy import Decision, decide
from autodist_ray.errors import CheckpointError, ConfigError, TrainingError, UnsupportedError
from autodist_ray.protocol.position import resumed
from autodist_ray.protocol.step_info import CallInfo, GradientForm, OptimizerInfo, StepInfo
from autodist_ray.runtime.sync.buckets import Reply
from autodist_ray.runtime.sync.plan import ClipAt, SyncPlan
from autodist_ray.strategy import GraphItem, ResourceSpec, VariableSpec
from autodist_ray.strategy.plan import compile_plan
from tests.support.layouts import BUILDERS

HOSTS = ResourceSpec.from_dict({"nodes": [{"address": "a", "chief": True, "cpus": [0]}, {"address": "b", "cpus": [0]}]})
TABLE_AND_DENSE = [((100, 4), GradientForm.ROWS), ((8, 6), GradientForm.DENSE), ((6,), GradientForm.DENSE)]


def plan_for(builder, variables=TABLE_AND_DENSE, read_whole=(), hosts=HOSTS, **optimizer):
    entries = tuple(Entry(f"model/{i}", shape, "float32", f"v{i}:0") for i, (shape, _) in enumerate(variables))
    positions, forms = tuple(range(len(entries))), tuple(form for _, form in variables)
    infos = (OptimizerInfo("Some", positions, **optimizer),)
    step = StepInfo(entries, (CallInfo(0, positions, forms, depths=positions[::-1]),), infos, frozenset(read_whole))
    item = GraphItem(
        VariableSpec(e.name, e.shape, e.dtype, form is GradientForm.ROWS) for e, form in zip(entries, forms)
    )
    return SyncPlan(compile_plan(builder.build(item, hosts), item, hosts), step)


@given(
    st.sampled_from(BUILDERS),
    st.lists(
        st.tuples(st.sampled_from([(5, 3), (6,), (700, 400)]), st.sampled_from(GradientForm)), min_size=1, max_size=6
    ),
)
def test_every_element_of_every_gradient_goes_one_way(builder, variables):
    (call,) = plan_for(getattr(strategy, builder)(), variables).calls
    bucketed = [part for bucket in call.buckets for part in bucket.parts]
    parts = [*bucketed, *(p for p in call.local if p.is_rows), *(p for c in call.channels for p in c.parts)]
    for index, (_, form) in enumerate(variables):
        assert sum(part.shard.fraction for part in parts if part.index == index) == pytest.approx(
            0 if form is GradientForm.NONE else 1
        )
    assert len({bucket.label for bucket in call.buckets}) == len(call.buckets)
    assert all(len(b.parts) == 1 for b in call.buckets if any(p.shard.nbytes > 1e6 for p in b.parts))


def test_buckets_go_in_the_order_of_the_backward_pass():
    variables = [
        ((6,), GradientForm.DENSE),
        ((700, 400), GradientForm.DENSE),
        ((700, 400), GradientForm.DENSE),
        ((6,), GradientForm.DENSE),
    ]
    (call,) = plan_for(strategy.AllReduce(), variables).calls
    assert [[part.index for part in bucket.parts] for bucket in call.buckets] == [[2], [1], [3, 0]]


@pytest.mark.parametrize(
    ("optimizer", "rows"),
    [({}, [4, 3]), ({"needs_whole": {1: "its constraint"}}, [8, 3]), ({"stays_home": "it wraps others"}, [8, 6])],
)
def test_a_replica_updates_its_slice_of_what_the_optimizer_lets_it_split(optimizer, rows):
    plan = plan_for(strategy.PartitionedAR(), **optimizer)
    assert [shard.shape[0] for _, shard in plan.held(0, 1)] == [100, *rows]


def test_a_table_leaves_the_replicas_unless_the_step_reads_it_whole():
    reply = lambda plan: next(p.reply for c in plan.calls[0].channels for p in c.parts if p.position == 0)
    assert plan_for(strategy.PS()).remote == {0}
    assert reply(plan_for(strategy.PS())) is Reply.NOTHING
    assert reply(plan_for(strategy.PS(), read_whole=[0])) is Reply.VALUES
    assert reply(plan_for(strategy.PS(), read_whole=[0], touches_only_rows=True)) is Reply.TOUCHED_ROWS


@pytest.mark.parametrize(
    ("builder", "optimizer", "place"),
    [
        (strategy.AllReduce(), {"global_clipnorm": 1}, ClipAt.HOLDER),
        (strategy.PS(), {"global_clipnorm": 1}, ClipAt.HOLDER),
        (strategy.PSLoadBalancing(), {"clipnorm": 1}, ClipAt.HOLDER),
        (strategy.PSLoadBalancing(), {"global_clipnorm": 1}, ClipAt.POOL),
        (strategy.PartitionedPS(), {"clipnorm": 1}, ClipAt.POOL),
        (strategy.PS(), {"scales_dynamically": True}, ClipAt.POOL),
        (strategy.PartitionedPS(staleness=1), {"clipnorm": 1}, ClipAt.SENDER),
    ],
)
def test_a_norm_is_taken_where_all_of_it_is_known(builder, optimizer, place):
    assert plan_for(builder, **optimizer).calls[0].clip_at is place


def test_only_stale_plans_leave_lockstep_and_they_refuse_a_dynamic_loss_scale():
    assert plan_for(strategy.Parallax(staleness=1)).is_lockstep
    assert not plan_for(strategy.PS(staleness=1)).is_lockstep
    with pytest.raises(UnsupportedError, match="LossScaleOptimizer"):
        plan_for(strategy.PS(staleness=1), scales_dynamically=True)


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 50))
def test_dealt_data_goes_on_with_the_next_batch_on_any_number_of_replicas(before, after, steps):
    saved = [[[2, steps * before + rank]] for rank in range(before)]
    assert [resumed(saved, rank, after, False) for rank in range(after)] == [
        [[2, steps * before + rank]] for rank in range(after)
    ]


def test_a_shard_goes_on_from_its_own_place_or_from_the_same_fraction():
    saved = [[[1, 30]], [[2, 5]]]
    assert resumed(saved, 1, 2, True) == [[2, 5]]
    assert resumed(saved, 1, 3, True) == [[1, 20]]


@pytest.mark.parametrize(
    ("error", "failures", "decision"),
    [
        (TrainingError("died"), 1, Decision.RETRY),
        (TrainingError("died"), 2, Decision.END),
        (ConfigError("no data"), 0, Decision.END),
        (KeyboardInterrupt(), 0, Decision.KEEP),
        (CheckpointError("disk full"), 2, Decision.PASS_ON),
    ],
)
def test_only_a_runners_failure_is_retried_and_only_while_tries_are_left(error, failures, decision):
    assert decide(error, failures, max_failures=2) is decision
