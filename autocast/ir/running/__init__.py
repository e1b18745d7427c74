"""Runs a graph on a runtime."""
