"""Changes to a graph. They decide nothing."""
