"""The part of ``record`` and ``compare`` that runs inside the user's application.

``startup/sitecustomize.py`` loads this package when Python starts. ``activation.py`` waits until the application
imports ONNX Runtime, and ``hooks.py`` then reports every call of a session to a listener: ``writer.py`` for ``record``,
or ``swapping.py`` for ``compare``. ``index.py`` defines what a recording holds.

The application's environment may lack autocast, so this package imports only from itself, the standard library and
NumPy, which ONNX Runtime depends on. It keeps to the syntax of Python 3.9.
"""
