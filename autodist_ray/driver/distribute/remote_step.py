"""One of a model's steps on the hosts: sends them its traces, deals its batches, and runs its Python for them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Callable, NamedTuple, Sequence

import ray
import tensorflow as tf

from autodist_ray.cluster.team import Poll
from autodist_ray.common import tracebacks
from autodist_ray.compat import tf_internals, watching
from autodist_ray.compiler import ir, kernels
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep
from autodist_ray.data.batch import Sharding
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.driver.startup import Run
from autodist_ray.model import sending
from autodist_ray.payload.batches import SentBatch, Shares
from autodist_ray.payload.decoded import EncodedRows
from autodist_ray.payload.steps import for_sending
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.messages import Answer, InferenceOptions, Outcome, Question, Steps
from autodist_ray.shipping.packing import pack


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
        return len(run.replicas) > 1 and (self.how.is_global if self.how else run.is_global)

    def deal(
        self, run: Run, number: int, batch: SentBatch, whole: WholeStep
    ) -> list[tuple[SentBatch | None, Sharding | None]]:
        """Each rank's part of the batch of step `number`, and how the step takes it."""
        size = len(run.replicas)
        if self.is_global(run):
            split = batch.split(size, len(whole.step.graph.inputs), None if self.how else run.balance.weights)
            sharding = Sharding(whole.number, split, batch.rows)
            return [(batch.part(rank, split), sharding) for rank in range(size)]
        if not (self.how or size == 1 or self.tracing.needs_whole_batches):
            return [self._by_itself(batch.share(rank, size), whole.settings) for rank in range(size)]
        chosen = number % size if self.how else 0
        return [(batch, Sharding(whole.number, None)) if rank == chosen else (None, None) for rank in range(size)]

    def _by_itself(self, share: SentBatch | None, settings: TraceSettings) -> tuple[SentBatch | None, Sharding | None]:
        """Under staleness, a replica's rows are the batch."""
        if share is None:
            return None, None
        whole = self.tracing.for_batch(share, settings)
        if whole not in self.accepted:
            self.accept(whole)
        return share, Sharding(whole.number, None)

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

    @property
    def nbytes(self) -> int:
        return sum(item.batch.nbytes for item in self.items)

    def between(self, start: int, stop: int | None) -> Batches:
        items = self.items[start:stop]
        return self if len(items) == len(self.items) else Batches(self.step, items, self.takes_value)

    def by_host(self, run: Run, steps: Steps) -> list[Steps]:
        """Each with the shares of that host's replicas alone."""
        by_step = [self.step.deal(run, steps.first + at, *item) for at, item in enumerate(self.items[: steps.length])]
        self.step.ship(run)
        rows = [[share.rows if share else 0 for share, _ in dealt] for dealt in by_step]
        shares = [Shares([dealt[rank] for dealt in by_step], rows) for rank in range(len(run.replicas))]
        steps = steps._replace(balance=run.balance.changes)
        return [steps._replace(shares={rank: shares[rank] for rank in ranks}) for ranks in run.team.ranks]

    def rebalance(self, run: Run, outcome: Outcome) -> None:
        """After they were trained on. Timing must not decide what changes the answer, or its bits if those count."""
        batch, whole = self.items[0]
        is_exact = not (whole.settings.local_statistics or tf_internals.is_deterministic())
        # A wait for the driver looks like work, and decoding beside a GPU's step looks like none.
        is_misleading = self.step.asks_driver or (whole.settings.on_gpus and isinstance(batch, EncodedRows))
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
