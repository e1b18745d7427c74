"""Runs a stateful model on its own outputs, so that its data need not hold the state."""
