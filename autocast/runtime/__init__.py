"""Providers, sessions, TensorRT and Dask: the only importer of ONNX Runtime and TensorRT."""
