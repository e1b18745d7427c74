"""Turns two models' outputs into a verdict."""
