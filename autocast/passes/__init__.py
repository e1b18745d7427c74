"""Changes to a graph: those that prepare it for planning, and those that carry out a plan."""
