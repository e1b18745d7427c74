"""Measuring how far a converted model lies from its original, and judging that."""
