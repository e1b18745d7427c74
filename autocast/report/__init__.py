"""Formats the record of a conversion as JSON, text and HTML. It runs no model."""
