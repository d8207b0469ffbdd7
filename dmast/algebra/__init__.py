"""Kernels, solvers and history terms: arrays in, arrays out."""
