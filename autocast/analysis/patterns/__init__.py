"""Recognisers for the idioms that exporters write, one for each."""
