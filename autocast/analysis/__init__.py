"""One dataflow solver, and the analyses on it. They answer questions and decide nothing."""
