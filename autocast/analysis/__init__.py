"""Analyses answer questions about a graph, and decide nothing."""
