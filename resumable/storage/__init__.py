"""Getting bytes: files that can seek, retries, reading ahead, and the chunk cache."""
