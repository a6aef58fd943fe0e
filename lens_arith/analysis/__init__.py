"""The public analyses. They see a model only through its `Runner`."""
