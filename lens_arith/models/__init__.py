"""Models and their runners: the only importer of transformer_lens and transformers."""
