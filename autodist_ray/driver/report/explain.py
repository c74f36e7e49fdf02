"""A strategy in words: where each variable lives, and what that costs."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Callable, Sequence

from autodist_ray.common import checks
from autodist_ray.driver.report.tables import size, table
from autodist_ray.strategy import strategy_pb2 as pb
from autodist_ray.strategy.costs import is_sharded, is_sliced, load_of
from autodist_ray.strategy.message import Strategy
from autodist_ray.strategy.plan import Reduce, Rule, RuleReader, compile_plan, implied_resources
from autodist_ray.strategy.resource_spec import DeviceSpec, DeviceType

if TYPE_CHECKING:
    from autodist_ray.driver.startup import Run
    from autodist_ray.protocol.step_info import Exchanged

_MOVES = {
    "MOVE_EITHER": "the weight or the rows move",
    "MOVE_WEIGHTS": "the weight moves",
    "MOVE_ROWS": "the rows move",
}
_TERMS = {
    "split update": "Split update: each replica updates one slice of the variable, keeps the optimizer's state for "
    "that slice alone, and sends the new slice to the others.",
    "factors": "Factors: the two matrices whose product is the gradient travel in its place.",
    "sharded": "Sharded: each replica stores one slice of the variable. For each use, the weight is gathered, or else "
    "the batch's rows go to its slices.",
    "PS on": "PS: a parameter server. That host holds the optimizer's state for the variable, and updates it.",
}


class Explanation(str):
    """Text that also reads well as the value of an expression, in a shell or a notebook."""

    def __repr__(self) -> str:
        return str(self)


def explain_file(strategy: Strategy) -> Explanation:
    rules = RuleReader(implied_resources(strategy))
    rows = [(node.var_name, *_placement(node, rules, _on_one_hosts_gpus(strategy))) for node in strategy.node_config]
    note = "A strategy holds no shapes, so bytes and memory are unknown. trainer.explain() gives them."
    return _joined(_replicas(strategy), table([("variable", "parts", "kept in step by"), *rows]), note)


def explain_run(run: Run, line_of: Callable[[int], str] = lambda origin: "", of_input: str = "") -> Explanation:
    """`line_of` gives the user's line for an op, where only the driver knows it. `of_input` says how data comes."""
    # The command that explains a file needs no Ray.
    from autodist_ray.driver import measuring

    strategy, graph_item, resources, compile_s = run.strategy, run.description.graph_item, run.resources, run.compile_s
    step = run.measurements.step if run.measurements else measuring.known_of_step(run.description)
    step, exchanges = (
        (step, run.description.step.exchanges) if run.is_global else (replace(step, exchanges=(), is_global=False), ())
    )
    plan = compile_plan(strategy, graph_item, resources)
    rules, nodes = RuleReader(resources), {node.var_name: node for node in strategy.node_config}
    rows: list[Sequence[str | list[int]]] = [("variable", "shape", "size", "gradient", "parts", "kept in step by")]
    for variable in (shards[0].variable for shards in plan.shards.values()):
        kind = "none" if variable.name in step.constant else "rows" if variable.sparse else "dense"
        parts, how = _placement(nodes[variable.name], rules, run.uses_nccl)
        shard = plan.shards[variable.name][0]
        how += "; split update" * is_sliced(plan, shard, step)
        if shard.sharding and not is_sharded(plan, shard, step):
            parts, how = "1", "all-reduce; it cannot be sharded"
        rows.append((variable.name, list(variable.shape), size(variable.nbytes), kind, parts, how))
    model, load = load_of(strategy, graph_item, resources, step=step)
    sent, memory = model.summary(load).bytes_sent, model.memory(load)
    hosts = [
        [
            "host",
            "bytes sent a step",
            "weights",
            "optimizer state",
            "gradients",
            "activations",
            "gathered",
            "memory in all",
        ]
    ]
    for at, host in enumerate(model.hosts):
        kinds = [kind[at] for kind in memory]
        hosts.append([host, *map(size, [sent[host], *kinds, sum(kinds)])])
    tables = [variable.name for variable in graph_item if variable.sparse]
    notes = [
        f"The bytes leave out the rows of {name}, which depend on the data; trainer.profile() counts them."
        for name in tables
        if name not in step.rows
    ]
    notes += [
        f"The step also reads {name} whole, so each replica keeps a copy." for name in tables if name in step.read_whole
    ]
    told = "\n".join(["".join(str(row[-1]) for row in rows), *run.reasons])
    notes += [meaning for term, meaning in _TERMS.items() if term in told]
    if of_input:
        notes.append(f"Input: {of_input}.")
    if run.balance.weights:
        shares = checks.listed([f"{weight:.0%}" for weight in run.balance.weights], 16)
        notes.append(f"The replicas differ in speed, so by rank they get {shares} of a batch's rows.")
    if compile_s:
        shapes = "1 shape" if len(compile_s) == 1 else f"{len(compile_s)} shapes"
        notes.append(
            f"XLA has compiled the step for {shapes} of batch, which took {sum(compile_s):.1f} s with a step of each."
        )
    why = ["Auto's reasons, with what each other choice would add to a step:", *run.reasons] if run.reasons else []
    sections = table(rows), table(hosts), _exchanges(exchanges, line_of), "\n".join(notes), "\n".join(why)
    return _joined(_replicas(strategy), *sections)


def _exchanges(exchanges: Sequence[Exchanged], line_of: Callable[[int], str]) -> str:
    rows = [("message", "what", "bytes from a replica", "op", "your line")]
    for each in exchanges:
        nbytes = "depends on the data" if each.nbytes is None else size(each.nbytes)
        rows.append((str(each.message + 1), each.kind, nbytes, each.name, each.line or line_of(each.origin)))
    return f"Collectives inside a step, beside the gradients':\n{table(rows)}" if exchanges else ""


def _joined(*sections: str) -> Explanation:
    return Explanation("\n\n".join(filter(None, sections)))


def _on_one_hosts_gpus(strategy: Strategy) -> bool:
    devices = list(map(DeviceSpec.from_string, strategy.graph_config.replicas))
    is_on_gpus = all(device.device_type is DeviceType.GPU for device in devices)
    return is_on_gpus and len(devices) > 1 and len({device.host_address for device in devices}) == 1


def _replicas(strategy: Strategy) -> str:
    names = list(strategy.graph_config.replicas)
    xla = "\nXLA compiles the step." * strategy.graph_config.xla
    return f"Replicas ({len(names)}): " + ", ".join(names[:16]) + (", ..." if len(names) > 16 else "") + xla


def _placement(node: pb.Node, rules: RuleReader, uses_nccl: bool) -> tuple[str, str]:
    parts = node.part_config or [node]
    counts = Counter(rules.read(part, node.var_name) for part in parts)
    groups = sorted({part.AllReduceSynchronizer.group for part in parts if part.HasField("AllReduceSynchronizer")})
    texts = [
        _rule(rule, groups, uses_nccl) + (f" x{count}" if len(parts) > 1 else "") for rule, count in counts.items()
    ]
    more = f"; and {len(texts) - 4} more" if len(texts) > 4 else ""
    return node.partitioner or "1", "; ".join(texts[:4]) + more


def _rule(rule: Rule, groups: Sequence[int], uses_nccl: bool) -> str:
    if isinstance(rule, Reduce) and rule.sharding:
        return f"sharded ({_MOVES[rule.sharding]})"
    if isinstance(rule, Reduce):
        details = [f"group {groups[0]}" if len(groups) == 1 else f"groups {groups[0]} to {groups[-1]}"]
        # A strategy may say NCCL whatever its replicas are, as AutoDist's builders do. That alone does not make it so.
        details += ["NCCL"] * (uses_nccl and rule.spec != "RING")
        details += [word for word in (rule.spec, rule.compressor) if word not in ("AUTO", "NCCL", "NoneCompressor")]
        details += ["factors"] * rule.factors
        return f"all-reduce ({', '.join(details)})"
    details = ["proxy"] * rule.proxy + ["asynchronous"] * (not rule.sync)
    details += [f"staleness {rule.staleness}"] * bool(rule.staleness)
    return f"PS on {rule.owner}" + (f" ({', '.join(details)})" if details else "")
