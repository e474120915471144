"""The user's functions, and the seeds and error handling under which they run."""
