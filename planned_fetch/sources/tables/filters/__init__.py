"""The `where=` argument: its text, and the conditions that it stands for."""
