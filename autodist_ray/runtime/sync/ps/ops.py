"""The ops that a step gains for parameter servers: pushing gradients, and taking replies."""

from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.runtime.state.replica_state import ReplicaVariables
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import GradientShard, Reply
from autodist_ray.runtime.sync.exchange import ByShard
from autodist_ray.runtime.sync.gradients import Gradients, Rows, cut, row_specs
from autodist_ray.runtime.sync.plan import CallPlan, Channel
from autodist_ray.runtime.sync.ps import protocol
from autodist_ray.runtime.sync.ps.client import Client
from autodist_ray.runtime.update.controls import Controls


class ServerExchange:
    """Sends gradients to their owners, and gives back the new values. It is used as an `Exchange` is."""

    def __init__(self, call: CallPlan, client: Client, variables: ReplicaVariables, cpu: str) -> None:
        self._call, self._client, self._variables, self._cpu = call, client, variables, cpu

    def start(self, gradients: Gradients, controls: Controls) -> Pending:
        call, client = self._call, self._client
        if not call.channels:
            return Pending()
        tensors = {part.index: tf.nest.flatten(gradients[part.index]) for c in call.channels for part in c.parts}
        indices, widths = list(tensors), [len(own) for own in tensors.values()]

        def push(packed: np.ndarray, *flat: np.ndarray) -> None:
            client.push(call, packed, dict(zip(indices, protocol.by_part(flat, widths))))

        bridge.hand_over(push, [controls.pack(), *tf.nest.flatten(list(tensors.values()))], self._cpu)
        specs = [spec for channel in call.channels for spec in _reply_specs(channel)]
        return Pending(lambda: client.replies(call), [], specs)

    def add_totals(self, own: tf.Tensor) -> tf.Tensor:
        """The sum of this replica's statistics and the owners', which the owners then get too."""
        if not self._call.channels:
            return own
        add = lambda sums: [self._client.add_totals(self._call, sums)]
        return bridge.call(add, [own], [tf.TensorSpec.from_tensor(own)])[0]

    def finish(self, pending: Pending) -> ByShard:
        channels, values = self._call.channels, {}
        by_channel = protocol.by_part(pending.outputs, [1 + sum(protocol.reply_widths(c)) for c in channels])
        for channel, (is_new, *flat) in zip(channels, by_channel):
            for part, reply in zip(channel.parts, protocol.by_part(flat, protocol.reply_widths(channel))):
                if part.reply is Reply.TOUCHED_ROWS:
                    values[part] = Rows(*reply)
                elif part.reply is Reply.VALUES:
                    values[part] = reply[0] if channel.rule.exact else self._new_or_current(part, is_new, reply[0])
        return values

    def _new_or_current(self, part: GradientShard, is_new: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        variable = self._variables.at(part.position)
        return tf.cond(is_new, lambda: tf.reshape(value, part.shard.shape), lambda: cut(part.shard, variable.value()))


def _reply_specs(channel: Channel) -> Sequence[tf.TensorSpec]:
    """Of what `Client.replies` gives for a channel."""
    specs = [tf.TensorSpec((), tf.bool)]
    for part in channel.parts:
        if part.reply is Reply.TOUCHED_ROWS:
            specs += row_specs(part.shard, part.shard.variable.dtype)
        elif part.reply is Reply.VALUES:
            specs.append(tf.TensorSpec(part.shard.shape if channel.rule.exact else None, part.shard.variable.dtype))
    return specs
