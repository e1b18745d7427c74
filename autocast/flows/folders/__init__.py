"""Converts the models of one export together."""
