"""Batches and `tf.data` pipelines, as the driver and the hosts both handle them."""
