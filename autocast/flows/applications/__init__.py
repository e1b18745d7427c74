"""Judges converted models by what a whole application prints with them."""
