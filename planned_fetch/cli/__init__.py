"""The `planned-fetch` command. Only what reads samples, or a torch file, imports torch."""
