"""Loading, indexing, rewriting and saving models."""
