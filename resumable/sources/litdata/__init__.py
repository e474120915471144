"""litdata. All use of its private names is in this package."""
