import logging
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if os.name == "nt":  # under Wine, ONNX Runtime's first warning crashes a process whose stderr pytest has replaced
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_logging():
    """The command line installs a handler, which would outlive the test's captured stderr."""
    yield
    logger = logging.getLogger("autocast")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
