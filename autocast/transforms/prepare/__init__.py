"""Changes that come before any node's precision is chosen."""
