"""A training loop of the script's own: its `tf.function`s run on the cluster, and its Python stays on the driver."""
