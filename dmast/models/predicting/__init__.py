"""What `Forecaster` and `Ensemble` need around their numerics: labels, reading, gaps and memory."""
