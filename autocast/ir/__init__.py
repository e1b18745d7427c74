"""The graph, its editor, the operator table, type constraints, lazy weights, loading and saving."""
