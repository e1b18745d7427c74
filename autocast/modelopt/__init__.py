"""The interface of NVIDIA ModelOpt AutoCast."""
