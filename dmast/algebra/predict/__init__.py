"""The numerics of forecasts and ensembles: cycles, a regression at each place, and ALTO on what is left.

Both predict a target from a few inputs of its own shape: its past steps, or the members of an ensemble.
Arrays are float64 of (variables, steps, cells).
"""
