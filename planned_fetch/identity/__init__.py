"""What makes two datasets the same one. Below `planning`, since a planner keeps its dataset's identity."""
