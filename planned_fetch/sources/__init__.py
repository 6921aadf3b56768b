"""Our own datasets, and what the loader may ask of any dataset."""
