"""Everything that starts other software: ONNX Runtime, TensorRT, the graph fusers, Dask and child processes.

No other part of the package imports ONNX Runtime or TensorRT.
"""
