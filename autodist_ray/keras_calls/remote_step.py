"""One of a model's steps on the hosts: sends them its traces, deals its batches, and runs its Python for them."""

from __future__ import annotations

from typing import Generator, NamedTuple, Sequence

import ray
import tensorflow as tf

from autodist_ray import tracebacks
from autodist_ray.cluster.shipping import pack
from autodist_ray.cluster.team import Call
from autodist_ray.compiler import ir
from autodist_ray.driver.startup import Run
from autodist_ray.engine.builtin.compat import graphs, watching
from autodist_ray.engine.builtin.data.sent import SentBatch
from autodist_ray.engine.builtin.data.sources import Form
from autodist_ray.engine.builtin.joined import shipping
from autodist_ray.engine.builtin.joined.whole import Settings, WholeStep
from autodist_ray.engine.builtin.model import sending
from autodist_ray.engine.protocol import Adding, Answer, FullEngine, Question, Steps
from autodist_ray.keras_calls.tracing import Tracing


class TracedBatch(NamedTuple):
    batch: SentBatch
    whole: WholeStep


def takes_turns(whole: WholeStep) -> bool:
    """Whether the replicas can each predict whole batches: no batch leaves anything for the next."""
    return all(node.op in ir.CHECKS or node.bodies or not node.has_effects for node in whole.step.graph.walk())


class RemoteStep:
    """A `Dealer`. `how` is None for the step that trains, whose first trace the hosts have from the start."""

    def __init__(self, tracing: Tracing, number: int, how: Adding | None, known: Sequence[object]) -> None:
        self.tracing, self.number, self.how = tracing, number, how
        self.accepted: dict[WholeStep, ray.ObjectRef | None] = {}
        """The traces that it runs, each with its parcel."""
        self.asks_driver = False
        self._known, self._keeps_whole = known, False
        self._run: Run | None = None
        self._sent: set[WholeStep] = set()

    def accept(self, whole: WholeStep, is_there: bool = False) -> None:
        sent = None if is_there else sending.send(shipping.for_sending(whole), self._known)[0]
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

    def by_host(self, run: Run, steps: Steps, batches: Sequence[TracedBatch]) -> list[Steps]:
        """Each with the shares of that host's replicas alone."""
        by_step = [self._dealt(run, steps.first + place, *batch) for place, batch in enumerate(batches)]
        self.ship(run)
        rows = [[share.rows if share else 0 for share, _ in dealt] for dealt in by_step]
        shares = lambda ranks: {rank: [dealt[rank][0] for dealt in by_step] for rank in ranks}
        forms = lambda ranks: {rank: [dealt[rank][1] for dealt in by_step] for rank in ranks}
        return [steps._replace(shares=shares(own), forms=forms(own), rows=rows) for own in run.team.ranks]

    def chats(self, run: Run, answers: dict[tuple[int, int], Answer]) -> list[Generator[Call, Question | None, None]]:
        """`answers` are kept, so that a stretch repeated after a failure does not run the user's Python again."""

        def chat(host: int) -> Generator[Call, Question | None, None]:
            answer = None
            while True:
                question = yield run.team.submit_aside(host, FullEngine.next_question, answer)
                answer = question and (answers.get(question[:2]) or self._answer(run, question))
                if question and answer and not answer.error:
                    answers[question[:2]] = answer

        hosts = [run.lead] if self._joins(run) else [at for at, ranks in enumerate(run.team.ranks) if ranks]
        return list(map(chat, hosts if self.asks_driver else []))

    def _joins(self, run: Run) -> bool:
        return len(run.replicas) > 1 and (self.how.joins if self.how else run.joins)

    def _dealt(
        self, run: Run, number: int, batch: SentBatch, whole: WholeStep
    ) -> list[tuple[SentBatch | None, Form | None]]:
        size = len(run.replicas)
        if self._joins(run):
            split = batch.split(size, len(whole.step.graph.inputs))
            form = Form(whole.number, split, batch.rows)
            return [(batch.part(rank, split), form) for rank in range(size)]
        if not (self.how or self._keeps_whole or size == 1):
            try:
                return [self._by_itself(batch.share(rank, size), whole.settings) for rank in range(size)]
            except Exception:  # The step needs the batch as it is, as a stateful layer does.
                self._keeps_whole = True
        chosen = number % size if self.how else 0
        return [(batch, Form(whole.number, None)) if rank == chosen else (None, None) for rank in range(size)]

    def _by_itself(self, share: SentBatch | None, settings: Settings) -> tuple[SentBatch | None, Form | None]:
        """Under staleness, a replica's rows are the batch."""
        if share is None:
            return None, None
        whole = self.tracing.for_batch(share, settings)
        if whole not in self.accepted:
            self.accept(whole)
        return share, Form(whole.number, None)

    def _answer(self, run: Run, question: Question) -> Answer:
        whole = self.tracing.numbered(question.trace)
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
                outputs = graphs.run_eagerly(whole.ops[node.origin], inputs)
        except tf.errors.OpError as error:
            return Answer(question.rank, [], "\n".join([tracebacks.message(error), *whole.frames(node.origin)]))
        return Answer(question.rank, [tf.io.serialize_tensor(output).numpy() for output in outputs])
