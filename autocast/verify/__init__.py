"""Measures how far a converted model's outputs lie from the original's, and judges that against the tolerance.

The files, in a good order for reading:

- ``verifier.py`` runs a converted model on the feeds, and ``reference.py`` stores the original's outputs.
- ``emulation.py`` and ``arithmetic.py`` make a CPU round as a GPU does.
- ``decisions.py`` keeps a near tie in an ArgMax or a threshold from failing a sound model.
- ``pieces.py`` splits an output into what the graph packed into it, and ``statistic.py`` measures each piece's errors.
- ``judge.py`` applies the limits, and ``verdict.py`` holds the result and the user's criteria.
- ``checks.py`` tries the real model on ONNX Runtime and TensorRT, and ``divergence.py`` locates a failure.
"""
