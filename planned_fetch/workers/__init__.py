"""Turning keys into batches: one scheduler over inline, thread and process executors."""
