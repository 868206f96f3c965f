"""Backbones with a classification head, and feature extraction from them."""
