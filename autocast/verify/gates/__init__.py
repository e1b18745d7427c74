"""Checks of the real result: does it load, survive the optimiser, and build?"""
