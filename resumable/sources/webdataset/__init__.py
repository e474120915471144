"""The adapter for the `webdataset` library."""
