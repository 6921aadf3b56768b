"""The drop-in `DataLoader`, helpers for a group of ranks, and a module for each trainer.

Those that begin with a trainer's name and an underscore are parts of that trainer's module.
"""
