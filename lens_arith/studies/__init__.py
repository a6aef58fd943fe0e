"""Studies: analyses composed into one report."""
