"""The cursor, and an ordered window of steps in flight."""
