"""Implementations in PyTorch operators, most with a hand-written backward pass."""
