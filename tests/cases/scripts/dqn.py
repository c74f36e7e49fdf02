"""Deep Q-learning in a corridor, with a replay buffer and a target network."""

import sys

import keras
import numpy as np
import tensorflow as tf

LENGTH = 6


def network():
    return keras.Sequential([keras.Input([LENGTH]), keras.layers.Dense(12, "tanh"), keras.layers.Dense(2)])


class Agent:
    def __init__(self):
        self.online, self.target = network(), network()
        self.optimizer = keras.optimizers.Adam(0.01, clipnorm=1.0)

    @tf.function
    def learn(self, states, actions, rewards, following, ends, discount=0.9):
        wanted = rewards + discount * (1 - ends) * tf.reduce_max(self.target(following), axis=1)
        with tf.GradientTape() as tape:
            values = tf.gather(self.online(states), actions, batch_dims=1)
            loss = keras.losses.huber(wanted, values)
        self.optimizer.apply(tape.gradient(loss, self.online.trainable_weights), self.online.trainable_weights)
        return {"loss": loss, "errors": tf.abs(wanted - values)}


def main():
    keras.utils.set_random_seed(0)
    agent, views, memory, place, learnt = Agent(), np.eye(LENGTH, dtype="float32"), [], 0, []
    for moment in range(40):
        greedy = int(tf.argmax(agent.online(views[place][None])[0]))
        action = np.random.randint(2) if np.random.rand() < 0.5 else greedy
        following = max(place + 2 * action - 1, 0)
        has_ended = np.float32(following == LENGTH - 1)
        memory.append((views[place], action, has_ended - np.float32(0.1), views[following], has_ended))
        place = 0 if has_ended else following
        if moment >= 16:
            sample = [memory[at] for at in np.random.randint(len(memory), size=16)]
            learnt += agent.learn(*map(np.array, zip(*sample))).values()
        if moment % 6 == 0:
            agent.target.set_weights(agent.online.get_weights())
            agent.optimizer.learning_rate = agent.optimizer.learning_rate * 0.9
    return [*learnt, *agent.online.get_weights(), *agent.target.get_weights()]


if __name__ == "__main__":
    np.savez(sys.argv[1], *main())
