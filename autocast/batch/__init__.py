"""Job files, and running their jobs unattended."""
