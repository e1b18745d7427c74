"""Changes that only a runtime's fault makes necessary. Each names the runtime and its version."""
