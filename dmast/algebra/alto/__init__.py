"""ALTO (Yu, Cheng and Liu, 2015): online regression whose coefficient tensor has low Tucker rank."""
