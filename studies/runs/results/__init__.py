"""A run's result: its stored records, how they are built, and their terminal text."""
