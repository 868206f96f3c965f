"""The library under the Lightning layers: files, images, tables, noise estimation and statistics."""

__version__ = "0.7.0"
