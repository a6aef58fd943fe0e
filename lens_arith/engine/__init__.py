"""Batches, edits, metrics, streamed activations and the sweep."""
