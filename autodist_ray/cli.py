"""The `autodist-ray` command."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from typing import Sequence

from autodist_ray.config import FailureConfig, ScalingConfig, as_scaling
from autodist_ray.errors import AutodistRayError
from autodist_ray.report.explain import explain_file
from autodist_ray.report.tables import table
from autodist_ray.strategy import Strategy


def main(words: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(words)
    if getattr(options, "address", None):
        os.environ["RAY_ADDRESS"] = options.address
    try:
        options.command(options)
    except AutodistRayError as error:
        print(f"autodist-ray: {error}", file=sys.stderr)
        return getattr(error, "status", 1)
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autodist-ray", description="TensorFlow training on Ray.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")
    address = "of the Ray cluster (default: RAY_ADDRESS, else the one running here, else a new local one)"

    run = commands.add_parser("run", help="run an unedited AutoDist script on every host")
    run.add_argument("--address", help=address)
    hosts = run.add_mutually_exclusive_group()
    hosts.add_argument(
        "--hosts-from-ray", action="store_true", help="use every free host, not the script's resource file"
    )
    hosts.add_argument("--resource-spec", metavar="SPEC", help="use this resource file, not the script's")
    run.add_argument("--timeout", type=float, default=FailureConfig.timeout_s, help="the longest wait, in seconds")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    run.set_defaults(command=_run)

    cluster = commands.add_parser("cluster", help="print the hosts and devices that a run would get")
    cluster.add_argument("--address", help=address)
    cluster.add_argument("spec", nargs="?", metavar="SPEC", help="an AutoDist resource file")
    cluster.set_defaults(command=_cluster)

    explain = commands.add_parser("explain", help="print where a strategy puts each variable")
    explain.add_argument("file", metavar="STRATEGY_FILE")
    explain.set_defaults(command=lambda options: print(explain_file(Strategy.deserialize(path=options.file))))
    return parser


def _run(options: argparse.Namespace) -> None:
    from autodist_ray.launch import run_script

    scaling = ScalingConfig() if options.hosts_from_ray else options.resource_spec
    run_script(options.script, options.arguments, scaling, FailureConfig(timeout_s=options.timeout).timeout_s)


def _cluster(options: argparse.Namespace) -> None:
    request = as_scaling(options.spec)
    from autodist_ray.cluster.connection import Connection
    from autodist_ray.cluster.hosts import shapes_wanted
    from autodist_ray.cluster.placement import preview

    with contextlib.closing(Connection(sum(cpus for cpus, _ in shapes_wanted(request)))) as connection:
        hosts = preview(request)
    rows = [("host", "role", "CPUs", "replicas")]
    for host in hosts:
        devices = [f"GPU:{i}" for i in host.spec.gpus] or [f"CPU:{i}" for i in host.spec.cpus]
        rows.append(
            (
                host.name,
                "chief" if host.spec.chief else "worker",
                f"{host.cpus:g}",
                " ".join(devices[: host.replicas]) or "none",
            )
        )
    print(table(rows) + ("\nNo cluster is running, so a run would start a local Ray." if connection.is_local else ""))
