"""Reads calibration data from files, folders and Python objects."""
