"""What each runtime offers in 16 bits."""
