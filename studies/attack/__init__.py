"""A run's accuracy under perturbations."""
