"""Frames of videos that lie in byte ranges of files. PyAV is imported when the first one is read."""
