"""Runs strategies on today's TensorFlow and Keras 3."""
