"""Loads, edits and saves an ONNX graph, and answers the questions about it that several stages share."""
