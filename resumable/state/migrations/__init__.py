"""Readers of the released formats. Each turns its format into the next one."""
