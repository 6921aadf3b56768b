"""The six keys of a checkpoint, the history that they hold, and the comparison that explains a refusal."""
