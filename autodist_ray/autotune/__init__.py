"""Measures the step and the hardware on the hosts, for `Auto`. The cost model is in `strategy/`."""
