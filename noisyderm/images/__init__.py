"""Image decoding, augmentation, embeddings and near-duplicate search."""
