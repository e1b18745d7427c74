"""The part of ``record`` and ``compare`` that runs inside the application.

The application's environment may lack autocast, so this package imports only from itself, the standard library and
NumPy, which ONNX Runtime brings. It keeps to the syntax of Python 3.9.
"""
