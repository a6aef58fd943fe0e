"""Hook points over transformers models."""
