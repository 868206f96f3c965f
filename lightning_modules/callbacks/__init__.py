"""Callbacks that the classifier installs around its steps."""
