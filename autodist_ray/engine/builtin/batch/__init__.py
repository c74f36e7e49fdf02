"""Makes the replicas' batches act as one joined batch. Start at `joined.py`."""
