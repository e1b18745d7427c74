"""Running models: calibration, 16-bit emulation and comparison."""
