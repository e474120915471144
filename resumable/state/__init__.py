"""What is saved: typed cursors, the layout that they refer to, and how both are written."""
