"""Writing and reading back what a run stores: checkpoints, backbones and predictions."""
