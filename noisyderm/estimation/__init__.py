"""Label noise estimation: features and labels in, a ``NoiseEstimate`` out. docs/method.md states the method."""
