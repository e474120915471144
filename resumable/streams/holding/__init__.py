"""Buffering rows: a stream reads a block ahead, in a way that lets a resume read and verify it again."""
