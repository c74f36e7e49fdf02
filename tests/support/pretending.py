"""Stands in for what `Auto` times, so that its choices do not depend on how busy this machine is."""

import contextlib
import dataclasses
import re
from unittest import mock

from autodist_ray.driver import measuring
from autodist_ray.driver.distribute import layouts
from autodist_ray.strategy import ClusterCosts, GpuCosts


@contextlib.contextmanager
def computing_takes(seconds_on, bandwidth=1e9, activation_bytes=0, starts_on_one=False, memory=1e9):
    """`seconds_on` takes the number of hosts. Yields those numbers, as they are measured on."""
    plain, counts = measuring.measure, []

    def measure(team, *arguments):
        remembered = arguments[2]
        found, hosts = plain(team, *arguments), len(team.hosts)
        counts.append(hosts)
        remembered.cluster = ClusterCosts(bandwidth=bandwidth)
        step = dataclasses.replace(found.step, compute_s=seconds_on(hosts), update_s_per_byte=3e-10)
        step = dataclasses.replace(step, activation_bytes=activation_bytes)
        cluster = dataclasses.replace(
            remembered.cluster, memory=dict.fromkeys(found.cluster.memory, memory), gpus=GpuCosts(memory)
        )
        return found._replace(cluster=cluster, step=step)

    with mock.patch.multiple(measuring, measure=measure, with_xla_trial=lambda team, found, timeout_s: found):
        with mock.patch.object(layouts, "ONE_HOST_BYTES", layouts.ONE_HOST_BYTES if starts_on_one else 0):
            yield counts


def tiny(hosts):
    return 1e-4 / hosts


def heavy(hosts):
    return 1 / hosts


def replicas_of(run):
    return int(re.match(r"Replicas \((\d+)\)", run.explain())[1])
