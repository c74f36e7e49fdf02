"""The `autodist-ray` command."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import re
import sys
from typing import Callable, Mapping, NoReturn, Sequence

from autodist_ray.cluster.config import FailureConfig, ScalingConfig, as_scaling
from autodist_ray.driver.distribute.directory import RunAgain
from autodist_ray.driver.report.explain import explain_file
from autodist_ray.driver.report.tables import table
from autodist_ray.errors import AutodistRayError, ConfigError, PlacementError, UnsupportedError
from autodist_ray.strategy import Strategy

_FOR_KERAS = "strategy max_failures batch_statistics checkpoint_dir verify strict explain is_module".split()


def main(words: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(words)
    start = os.getcwd(), dict(os.environ)
    if getattr(options, "address", None):
        os.environ["RAY_ADDRESS"] = options.address
    try:
        options.command(options)
    except AutodistRayError as error:
        print(f"autodist-ray: {error}", file=sys.stderr)
        # With `words`, this process is some other program's.
        if isinstance(error, RunAgain) and words is None:
            _start_again(*start)
        return getattr(error, "status", 1)
    except KeyboardInterrupt:
        return 130
    return 0


def _start_again(folder: str, environment: Mapping[str, str]) -> NoReturn:
    """In a new Python, so that nothing is left of what the script has imported or set."""
    import ray

    print("autodist-ray: Running it again.", file=sys.stderr, flush=True)
    sys.stdout.flush()
    ray.shutdown()
    os.chdir(folder)
    os.execve(sys.executable, getattr(sys, "orig_argv", [sys.executable, *sys.argv]), environment)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autodist-ray", description="TensorFlow training on Ray.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")
    address = "of the Ray cluster (default: RAY_ADDRESS, else the one running here, else a new local one)"

    run = commands.add_parser("run", help="run an unedited Keras script, or on AutoDist's stack an AutoDist script")
    run.add_argument("--address", help=address)
    hosts = run.add_mutually_exclusive_group()
    hosts.add_argument(
        "--hosts-from-ray", action="store_true", help="use every free host, not an AutoDist script's resource file"
    )
    hosts.add_argument("--resource-spec", metavar="SPEC", help="use the hosts of this resource file")
    run.add_argument("--timeout", type=float, help=f"the longest wait, in seconds (default: {FailureConfig.timeout_s})")
    keras = run.add_argument_group("for a Keras script")
    keras.add_argument("--strategy", metavar="NAME_OR_FILE", help="a builder's name or a strategy file (default: Auto)")
    _add_scaling(keras.add_argument, "as many as make the model faster")
    keras.add_argument(
        "--max-failures", type=int, metavar="N", help="default: 3 lost processes, nodes or links in a row"
    )
    keras.add_argument("--checkpoint-dir", metavar="DIR", help="save there as it goes, and go on from there")
    keras.add_argument(
        "--batch-statistics", choices=["global", "local"], help="whose rows BatchNormalization sees (default: global)"
    )
    keras.add_argument(
        "--verify", action="store_true", help="take each model's first steps on the driver too, and compare"
    )
    keras.add_argument("--strict", action="store_true", help="make it an error for anything to train on the driver")
    keras.add_argument("--explain", action="store_true", help="print each model's plan before it trains")
    keras.add_argument("-m", action="store_true", dest="is_module", help="SCRIPT names a module, as for python -m")
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    run.set_defaults(command=_run)

    status = commands.add_parser("status", help="list the cluster's runs, and how far each is")
    status.add_argument("--address", help="of the Ray cluster (default: RAY_ADDRESS, else the one running here)")
    status.add_argument("--json", action="store_true", help="print a list of objects, for programs")
    status.set_defaults(command=_status)

    cluster = commands.add_parser("cluster", help="print the hosts and devices that a run would get")
    cluster.add_argument("--address", help=address)
    cluster.add_argument("spec", nargs="?", metavar="SPEC", help="an AutoDist resource file")
    cluster.set_defaults(command=_cluster)

    check = commands.add_parser("check", help="train small known cases on the cluster, and say what works")
    check.add_argument("--address", help=address)
    check.add_argument("--resource-spec", metavar="SPEC", help="use the hosts of this resource file")
    check.add_argument("--timeout", type=float, default=60, help="the longest wait, in seconds (default: %(default)s)")
    _add_scaling(check.add_argument, "every host with room")
    check.set_defaults(command=_check)

    explain = commands.add_parser("explain", help="print where a strategy puts each variable")
    explain.add_argument("file", metavar="STRATEGY_FILE")
    explain.set_defaults(command=lambda options: print(explain_file(Strategy.deserialize(path=options.file))))
    return parser


def _add_scaling(add: Callable[..., object], hosts: str) -> None:
    add("--num-hosts", type=int, metavar="N", help=f"default: {hosts}")
    add("--min-hosts", type=int, metavar="N", help="start, or go on, with as few as this")
    add("--replicas-per-host", type=_counts, metavar="N[,N...]", help="for all hosts, or for each")
    add("--cpus-per-replica", type=float, metavar="N", help="default: reserve one, and compute on all free cores")
    add("--use-gpu", action="store_true", default=None, help="default: where there are GPUs")
    add("--no-gpu", action="store_false", default=None, dest="use_gpu", help="use CPUs alone")


def _counts(text: str) -> int | list[int]:
    try:
        counts = [int(part) for part in re.split(r"[,+]", text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers such as 2,1") from None
    return counts if len(counts) > 1 else counts[0]


def _hosts(options: argparse.Namespace) -> ScalingConfig | str | None:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(ScalingConfig)}
    scaling = {name: value for name, value in given.items() if value is not None}
    if scaling and options.resource_spec:
        raise ConfigError("--resource-spec says which hosts and devices to use, so the other flags for them must go.")
    return ScalingConfig(**scaling) if scaling else options.resource_spec


def _run(options: argparse.Namespace) -> None:
    from autodist_ray.api import launch, script
    from autodist_ray.driver import arguments

    given = {name: value for name, value in vars(options).items() if value is not None}
    failure = FailureConfig(options.max_failures, timeout_s=given.get("timeout", FailureConfig.timeout_s))
    hosts = _hosts(options) or (ScalingConfig() if options.hosts_from_ray else None)
    if not arguments.has_old_tensorflow():
        is_file = options.strategy and os.path.isfile(options.strategy)
        builder = Strategy.deserialize(path=options.strategy) if is_file else arguments.as_builder(options.strategy)
        is_set = "timeout" in given or "max_failures" in given
        settings = builder, hosts, failure if is_set else None, given.get("batch_statistics", "global")
        flags = script.Flags(options.is_module, options.checkpoint_dir, options.verify, options.strict, options.explain)
        script.run(options.script, options.arguments, *settings, flags)
    elif any(getattr(options, name) for name in _FOR_KERAS):
        raise ConfigError(
            "--strategy, --max-failures, --checkpoint-dir, --batch-statistics, --verify, --strict, --explain and -m "
            "are for Keras scripts. An AutoDist script has its builder."
        )
    else:
        launch.run_script(options.script, options.arguments, hosts, failure.timeout_s)


def _check(options: argparse.Namespace) -> None:
    from autodist_ray.common import process
    from autodist_ray.driver import arguments

    request, failure = as_scaling(_hosts(options)), FailureConfig(0, timeout_s=options.timeout)
    if arguments.has_old_tensorflow():
        raise UnsupportedError("check needs the built-in engine, and so TensorFlow 2.19 or later.")
    with process.quiet_tensorflow():
        from autodist_ray.api.check import command
    command.run(request, failure)


def _status(options: argparse.Namespace) -> None:
    import ray

    from autodist_ray.cluster import connection
    from autodist_ray.driver.monitoring import status

    has_joined = not ray.is_initialized()
    if has_joined and not connection.join_running_cluster():
        raise PlacementError("No Ray cluster is running here. Pass --address, or set RAY_ADDRESS.")
    try:
        runs = status.of_cluster()
    finally:
        if has_joined:
            ray.shutdown()
    print(json.dumps([run._asdict() for run in runs], indent=2) if options.json else status.as_table(runs))


def _cluster(options: argparse.Namespace) -> None:
    request = as_scaling(options.spec)
    from autodist_ray.cluster.connection import Connection
    from autodist_ray.cluster.placement import preview

    with contextlib.closing(Connection(request)) as connection:
        hosts = preview(request)
    rows = [("host", "role", "CPUs", "replicas")]
    for host in hosts:
        devices = [f"GPU:{i}" for i in host.spec.gpus] or [f"CPU:{i}" for i in host.spec.cpus]
        role = "chief" if host.spec.chief else "worker"
        rows.append((host.name, role, f"{host.cpus:g}", " ".join(devices[: host.replicas]) or "none"))
    print(table(rows) + ("\nNo cluster is running, so a run would start a local Ray." if connection.is_local else ""))
