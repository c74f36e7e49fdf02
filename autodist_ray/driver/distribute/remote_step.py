"""One of a model's steps on the hosts: sends them its traces, deals its batches, and runs its Python for them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Callable, NamedTuple, Sequence

import ray
import tensorflow as tf

from autodist_ray.cluster.team import Poll
from autodist_ray.common import tracebacks
from autodist_ray.compat import tf_internals, watching
from autodist_ray.compiler import ir, kernels
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.data.batch import Sharding
from autodist_ray.driver.distribute.input.dealing import is_seen_by
from autodist_ray.driver.distribute.input.sharing import Parts, shares_by_host
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.driver.startup import Run
from autodist_ray.model import sending
from autodist_ray.payload.batches import SentBatch
from autodist_ray.payload.decoded import Unfinished
from autodist_ray.payload.lanes import LaneRows
from autodist_ray.payload.shares import Deal, Shares, Stored
from autodist_ray.payload.steps import for_sending
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.messages import Answer, InferenceOptions, Outcome, Payload, Question, Steps, readers_of
from autodist_ray.shipping.packing import pack

# Fewer bytes travel with the call itself.
_STORED_FROM_BYTES = 2 << 20


class TracedBatch(NamedTuple):
    batch: SentBatch
    whole: WholeStep


def takes_turns(whole: WholeStep) -> bool:
    """Whether the replicas can each predict whole batches: no batch leaves anything for the next."""
    return all(node.op in ir.CHECKS or node.bodies or not node.has_effects for node in whole.step.graph.walk())


class RemoteStep:
    """A step on the hosts. `how` is None for the one that trains, which runs every trace of a program that does."""

    def __init__(self, tracing: Tracing, number: int, how: InferenceOptions | None, known: Sequence[object]) -> None:
        self.tracing, self.number, self.how = tracing, number, how
        self.accepted: dict[WholeStep, ray.ObjectRef | None] = {}
        """The traces that it runs, each with its parcel."""
        self.asks_driver = False
        self._known = known
        self._turns = itertools.count()
        self._run: Run | None = None
        self._sent: set[WholeStep] = set()

    def numbered(self, number: int) -> WholeStep:
        return next(whole for whole in self.accepted if whole.number == number)

    def accept(self, whole: WholeStep, first_call: int = 0, is_there: bool = False) -> None:
        """`first_call` is as in `WholeStep`."""
        placed = replace(whole, first_call=first_call)
        sent = None if is_there else sending.send(for_sending(placed), self._known)[0]
        self.accepted[whole] = sent and ray.put(pack({"code": {"trace": sent}}))
        self.asks_driver |= bool(whole.step.run_once)

    def ship(self, run: Run) -> list[WholeStep]:
        """Send what these hosts do not have yet. Returns the traces that they cannot run."""
        if run is not self._run:
            self._run, self._sent = run, set()
        new = {whole: parcel for whole, parcel in self.accepted.items() if parcel and whole not in self._sent}
        self._sent.update(new)
        add = lambda parcel: all(run.team.everywhere(FullEngine.add_trace, self.number, parcel, self.how))
        return [whole for whole, parcel in new.items() if not add(parcel)]

    def is_global(self, run: Run) -> bool:
        return len(run.replicas) > 1 and ((self.how.is_global or run.is_sharded) if self.how else run.is_global)

    def takes_parts(self, run: Run) -> bool:
        """Whether each replica's rows are a batch of their own, as under staleness."""
        return not (self.is_global(run) or self.how or len(run.replicas) == 1)

    def deal(self, run: Run, items: Sequence[TracedBatch]) -> list[Shares]:
        """By host."""
        size, is_global = len(run.replicas), self.is_global(run)
        batches = [_within_reach(batch, run) for batch, _ in items]
        if self.takes_parts(run):
            parts = {at: self._parts_of(batch, whole, size) for at, (batch, whole) in enumerate(items)}
            rows = [[own[rank][0].rows if rank in own else 0 for rank in range(size)] for own in parts.values()]
            return shares_by_host(run.team.ranks, batches, [Deal(None, None, each) for each in rows], parts)
        # Hosts take turns before a host's replicas do, as loading takes a host's processor.
        turns = [rank for column in itertools.zip_longest(*run.team.ranks) for rank in column if rank is not None]
        weights = None if self.how else run.balance.weights
        deals = []
        for batch, (_, whole) in zip(batches, items):
            taker = None
            if batch.is_made_whole or not is_global:
                among = readers_of(*batch.first_lane[2:], run.team.ranks) if isinstance(batch, LaneRows) else turns
                taker = among[next(self._turns) % len(among)]
            split = batch.split(size, len(whole.step.graph.inputs), weights) if is_global else None
            deals.append(Deal(Sharding(whole.number, split, batch.rows if is_global else 0), taker))
        return shares_by_host(run.team.ranks, batches, deals, {})

    def _parts_of(self, batch: SentBatch, whole: WholeStep, size: int) -> Parts:
        batch = batch.read_here() if isinstance(batch, LaneRows) else batch
        if self.tracing.needs_whole_batches:
            return {0: (batch, Sharding(whole.number, None))}
        parts = {}
        for rank in range(size):
            if share := batch.share(rank, size):
                own = self.tracing.for_batch(share, whole.settings)
                if own not in self.accepted:
                    self.accept(own)
                parts[rank] = share, Sharding(own.number, None)
        return parts

    def answer(self, run: Run, question: Question, on_error: Callable[[tf.errors.OpError], None]) -> Answer:
        whole = self.numbered(question.trace)
        node, given = whole.step.run_once[question.origin], iter(question.inputs)
        inputs = [
            whole.step.constants[tensor]
            if tensor.dtype is tf.resource
            else tf.io.parse_tensor(next(given), tensor.dtype)
            for tensor in node.inputs
        ]
        try:
            # The user's Python may read the model's variables, while the hosts' own threads are in the step.
            with run.team.beside_a_call():
                watching.announce(inputs)
                outputs = kernels.run(node, inputs)
        except tf.errors.OpError as error:
            on_error(error)
            return Answer(
                question.rank, node.origin, [], "\n".join([tracebacks.message(error), *whole.frames(node.origin)])
            )
        return Answer(question.rank, node.origin, [tf.io.serialize_tensor(output).numpy() for output in outputs])


@dataclass
class Batches:
    """The batches of one chunk of steps, on their way from the script's loop to the hosts."""

    step: RemoteStep
    items: Sequence[TracedBatch]
    takes_value: bool = False
    """Whether what the last step returns is wanted, and not its logs."""
    answers: dict[tuple[int, int], Answer] = field(default_factory=dict)
    """They are kept, so that a chunk which is repeated after a failure does not run the user's Python again."""
    refusals: list[tf.errors.OpError] = field(default_factory=list)
    """What the driver's ops have raised."""
    _sent_ahead: tuple[Run, int, Sequence[Payload]] | None = None
    """For that run and that count of its changes of balance, by host."""

    @property
    def nbytes(self) -> int:
        return sum(item.batch.nbytes for item in self.items)

    def between(self, start: int, stop: int | None) -> Batches:
        items = self.items[start:stop]
        return self if len(items) == len(self.items) else Batches(self.step, items, self.takes_value)

    def send_ahead(self, run: Run) -> None:
        """From the thread that reads the data, while the chunk before this one runs."""
        if self.step.takes_parts(run):
            return
        changes, shares = run.balance.changes, self.step.deal(run, self.items)
        has_work = any(isinstance(batch, Unfinished) for batch, _ in self.items)
        payloads = _stored(shares, least_bytes=0 if has_work else _STORED_FROM_BYTES)
        for host, payload in enumerate(payloads):
            if isinstance(payload, Stored):
                run.team.submit_aside(host, FullEngine.expect, [payload.ref])
        self._sent_ahead = run, changes, payloads

    def by_host(self, run: Run, steps: Steps) -> list[Steps]:
        """Each with the shares of that host's replicas alone."""
        ahead, self._sent_ahead = self._sent_ahead, None
        if ahead and ahead[0] is run and ahead[1] == run.balance.changes and steps.length == len(self.items):
            payloads = ahead[2]
        else:
            payloads = _stored(self.step.deal(run, self.items[: steps.length]), _STORED_FROM_BYTES)
        self.step.ship(run)
        steps = steps._replace(balance=run.balance.changes)
        by_payload = {id(payload): steps._replace(shares=payload) for payload in payloads}
        return [by_payload[id(payload)] for payload in payloads]

    def rebalance(self, run: Run, outcome: Outcome) -> None:
        """After they were trained on. Timing must not decide what changes the answer, or its bits if those count."""
        batch, whole = self.items[0]
        is_exact = not (whole.settings.local_statistics or tf_internals.is_deterministic())
        # A wait for the driver looks like work, and decoding beside a GPU's step looks like none.
        is_misleading = self.step.asks_driver or (whole.settings.on_gpus and isinstance(batch, Unfinished))
        # A replica that makes a whole batch does so for all.
        is_misleading |= batch.is_made_whole
        if self.step.is_global(run) and is_exact and not is_misleading:
            run.balance.note([outcome.efforts[rank] for rank in range(len(run.replicas))])

    def polls(self, run: Run) -> list[Poll]:
        """For the ops that the hosts ask the driver to run, in the middle of their steps."""
        hosts = [run.lead] if self.step.is_global(run) else [at for at, ranks in enumerate(run.team.ranks) if ranks]
        return [self._poll(run, host) for host in hosts if self.step.asks_driver]

    def _poll(self, run: Run, host: int) -> Poll:
        answer = None
        while True:
            question = yield run.team.submit_aside(host, FullEngine.next_question, answer)
            answer = question and (
                self.answers.get(question[:2]) or self.step.answer(run, question, self.refusals.append)
            )
            if answer and not answer.error:
                self.answers[question[:2]] = answer


def _within_reach(batch: SentBatch, run: Run) -> SentBatch:
    """The hosts may be others than those that have counted the rows of dealt files."""
    if isinstance(batch, LaneRows) and not is_seen_by(run, batch.draws[0].lanes[0].files):
        return batch.read_here()
    return batch


def _stored(shares: Sequence[Shares], least_bytes: int) -> list[Payload]:
    """Those of so many bytes go to the object store, once each."""
    distinct = {id(each): each for each in shares}
    payloads: dict[int, Payload] = {
        key: Stored(ray.put(each), each.nbytes) if each.nbytes >= least_bytes else each
        for key, each in distinct.items()
    }
    return [payloads[id(each)] for each in shares]
