"""Measures autocast against its peers. See docs/benchmarks.md."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
