"""FP32 models that behave on any CPU as a converted model does on its target."""
