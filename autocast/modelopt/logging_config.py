"""The package's logger."""

from autocast.log import configure_logging, logger

__all__ = ["configure_logging", "logger"]
