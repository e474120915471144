"""Who this process is, and how it talks to the other ranks."""
