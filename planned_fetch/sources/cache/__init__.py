"""Keeping decoded columns, in one process or for a whole machine, and loading them before they are needed."""
