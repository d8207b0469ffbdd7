"""Pictures of a fill: the HTML report, and the maps that the demo draws."""
