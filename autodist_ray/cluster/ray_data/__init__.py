"""Deals the blocks of Ray datasets to replicas, and can deal the same ones again after a failure.

Ray's own `streaming_split` cannot: a block that it has given to a replica goes with that replica's process.
"""
