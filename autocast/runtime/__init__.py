"""Providers, sessions and operator schemas: the only importer of ONNX Runtime."""
