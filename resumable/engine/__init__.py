"""What runs behind a ResumableDataLoader: lanes in this process or in workers, and the steps."""
