"""Training: configs, data streams, optimisers and the resumable loop."""
