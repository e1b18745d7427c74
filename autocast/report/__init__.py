"""The record of a conversion, as JSON, text and HTML."""
