"""A seeded mutation fuzzer for the readers. `PYTHONPATH=tests python -m support.fuzzing --help` runs it at length."""
