"""What users call: whole jobs, from input to result."""
