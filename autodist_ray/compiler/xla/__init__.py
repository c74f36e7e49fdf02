"""Rewrites a traced step, to send gradients early and to compile its arithmetic with XLA."""
