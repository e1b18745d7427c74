"""Running the original on the feeds, to measure the range of every tensor."""
