"""Holding rows back: reading a block ahead, so that a resume can read it again and check it."""
