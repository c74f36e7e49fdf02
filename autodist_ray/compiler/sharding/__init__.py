"""Rewrites a step for variables of which each replica stores only a slice. Start at `rewrite.py`.

A *slice* is one replica's part of a weight, or of a tensor of a weight's shape, along one axis. It is unlike a
replica's rows: its bounds follow from the number of replicas alone, and only the ops of `ops.py` lead to or from one.

A product with a sharded weight is made in one of two ways:

- *Move the weight.* The slices are all-gathered just before each use, and the gradient is reduce-scattered where it is
  made, as in FSDP. That is right for any use of a weight.
- *Move the rows.* Each replica multiplies the rows of all by its own slice, and sends the results back. The gradient's
  slice is made where it is stored. That sends fewer bytes where a batch is small beside the weight.
"""
