"""torch's `DataLoader` signature, helpers for a group of ranks, and a module for each trainer."""
