"""Vectors for integers, learned from sequences."""
