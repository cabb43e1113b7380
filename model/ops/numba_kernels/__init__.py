"""Loops compiled by Numba, for operations in which torch makes many passes over memory on a CPU."""
