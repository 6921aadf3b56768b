"""What a planner is given, checked, and what it keeps of that."""
