"""How many threads a run takes, from what its runners find."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray import ScalingConfig
from autodist_ray.cluster import connection, kernels
from autodist_ray.cluster.cores import Cores, ThreadChoice
from autodist_ray.cluster.hosts import Node, Replicas, choose_hosts, resources_of

NODES = [Node(name, name, 16) for name in "ab"]


def cores(machine, unreserved=15, usable=range(16)):
    return Cores(machine, frozenset(usable), unreserved)


def threads(request, *found, minds_others=True, nodes=NODES):
    return ThreadChoice().for_hosts(choose_hosts(request, nodes), lambda: found, minds_others)


@pytest.mark.parametrize(
    ("counts", "found", "expected"),
    [
        (None, [cores("a"), cores("b")], [16, 16]),
        (None, [cores("a"), cores("b", unreserved=11)], [12, 12]),
        (None, [cores("a"), cores("a")], [8, 8]),
        (None, [cores("a", usable=range(4)), cores("a", usable=range(4, 8))], [4, 4]),
        (None, [cores("a", 99, range(64)), cores("a", 99, range(64))], [16, 16]),
        ([2, 1], [cores("a", unreserved=14), cores("b")], [16, 8]),
        ([1, 0], [cores("a"), cores("b", unreserved=0)], [16, 16]),
        ([3, 3], [cores("a", usable=[0]), cores("a", usable=[0])], [3, 3]),
    ],
)
def test_replicas_share_what_is_free(counts, found, expected):
    assert threads(ScalingConfig(replicas_per_host=counts), *found) == expected


def test_a_container_computes_on_its_quota_and_not_on_all_that_it_sees(monkeypatch):
    monkeypatch.setattr("ray._private.utils._get_docker_cpus", lambda: 4.0)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    with mock.patch("ray.init") as init, mock.patch("ray.util.get_node_ip_address", lambda: "127.0.0.1"):
        connection._start_local(1)
    assert init.call_args.kwargs["num_cpus"] == 4
    assert threads(ScalingConfig(), *(cores(name, 99, range(64))._replace(quota=4) for name in "ab")) == [4, 4]


def test_a_deterministic_run_does_not_look_at_other_jobs():
    assert threads(ScalingConfig(), cores("a"), cores("b", unreserved=2), minds_others=False) == [16, 16]


def test_a_number_that_is_given_is_obeyed_and_a_resource_file_gives_none():
    assert threads(ScalingConfig(replicas_per_host=[2, 1], cpus_per_replica=1.5)) == [3, 2]
    assert threads(Replicas(2, 1, use_gpu=False)) == [1, 1]
    assert threads(resources_of(choose_hosts(ScalingConfig(), NODES)), cores("a"), cores("b")) == [16, 16]


def test_the_choice_outlasts_a_change_of_hosts():
    choice, hosts = ThreadChoice(), choose_hosts(ScalingConfig(), NODES)
    assert choice.for_hosts(hosts, lambda: [cores("a"), cores("b", unreserved=5)], True) == [6, 6]
    again = choose_hosts(tuple(hosts), [NODES[0], Node("c", "c", 16)])
    assert choice.for_hosts(again, lambda: [cores("a"), cores("c")], True) == [6, 6]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 60), st.sampled_from("xy")), min_size=1, max_size=6))
def test_no_machine_and_no_node_is_crowded_and_one_of_them_is_full(shapes):
    nodes = [Node(str(at), str(at), count + spare) for at, (count, spare, _) in enumerate(shapes)]
    counts, found = [count for count, *_ in shapes], [cores(machine, spare, range(48)) for _, spare, machine in shapes]
    taken = threads(ScalingConfig(replicas_per_host=counts), *found, nodes=nodes)

    def fits(own):
        on = lambda machine: sum(n for n, each in zip(own, found) if each.machine == machine)
        return max(on("x"), on("y")) <= 48 and all(n <= node.cpus for n, node in zip(own, nodes))

    assert fits(taken) and not fits([n + count for n, count in zip(taken, counts)])


@pytest.mark.parametrize(
    ("flags", "environment", "is_deterministic", "expected"),
    [
        ("avx avx2", {}, False, True),
        ("avx2 avx512f", {}, False, True),
        ("avx2 avx512_vnni", {}, False, False),
        ("avx", {}, False, False),
        ("", {}, False, False),
        ("avx2", {"TF_ENABLE_ONEDNN_OPTS": "0"}, False, False),
        ("avx2", {"TF_DETERMINISTIC_OPS": "1"}, False, False),
        ("avx2", {}, True, False),
    ],
)
def test_onednn_is_turned_on_with_avx2_unless_the_script_has_said(flags, environment, is_deterministic, expected):
    assert kernels.wants_onednn(set(flags.split()), environment, is_deterministic) == expected
