"""The passes of `Filler` over its source: census, choosing, learning and completing."""
