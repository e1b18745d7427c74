"""What each runtime offers in 16 bits, and how long a model takes on it."""
