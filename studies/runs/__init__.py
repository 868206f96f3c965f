"""One run: its config, its training and evaluation, its directory and its log."""
