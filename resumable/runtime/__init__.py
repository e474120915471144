"""The machinery behind a dataset and its loader: the position, the steps, the workers and the other ranks."""
