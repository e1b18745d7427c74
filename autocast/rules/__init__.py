"""Chooses the precision of each node. Nothing in this package changes the user's graph.

Start with ``planner.py``, which runs these steps in order:

1. ``facts.py`` gathers what is known about the graph: ranges, shapes, masks, state and costs.
2. ``rescaling.py`` divides tensors by powers of two, where that brings a MatMul or Conv into range.
3. ``overrides.py`` applies the user's flags.
4. The rules keep hazardous nodes in FP32. ``limits.py`` guards against overflow and underflow, with the help of
   ``magnitude.py``, and ``digits.py`` against the loss of significant digits. ``roles.py`` protects values that must be
   exact, and ``quantization.py`` the scales of quantized models.
5. ``partition.py`` gives each remaining node the type that makes the model fastest.

Verification sees only the user's data. So most rules exist for inputs that it never sees: larger, longer or flatter
ones.
"""
