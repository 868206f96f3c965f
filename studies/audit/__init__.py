"""Finding label errors, near-duplicates and outliers."""
