"""`scripts/gpu-check`. The process that keeps the time and writes the report never loads torch."""
