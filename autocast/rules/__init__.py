"""Chooses each node's precision. Nothing here edits a graph."""
