"""Errors, logging, number formats, safe writing and versioned JSON."""
