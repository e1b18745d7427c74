"""Finds the fastest plan that is within the tolerance. ``search.py`` describes the method."""
