"""A network's inputs: batches of images or cached features, their samplers and their loaders."""
