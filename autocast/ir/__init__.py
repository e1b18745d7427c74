"""The graph, its editor, the operator table, the dataflow solver, lazy weights, loading, saving and running."""
