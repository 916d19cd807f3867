"""The store: the only channel between workers. All SQL lives in this package."""
