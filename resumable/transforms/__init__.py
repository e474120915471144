"""What users call to describe their data. Each function checks its arguments, and returns a `Pipeline`."""
