"""Moving nodes to FP32 until a plan is within the tolerance."""
