"""Users' files: one way in for each kind."""
