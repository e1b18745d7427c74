"""Estimates of work, kernels and time."""
