"""The order of rows and batches, as pure functions: no torch and no I/O."""
