"""Tests that need a newer pyarrow than pypaimon allows. `make test` runs them in .venv-arrow."""
