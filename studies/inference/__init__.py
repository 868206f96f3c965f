"""The commands that run a checkpoint: ``validate``, ``test``, ``predict`` and ``export``."""
