"""Runs the original model on the calibration data, to measure the range of every tensor and the inputs' shapes."""
