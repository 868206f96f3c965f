"""Merging reviewers' choices into the user's table."""
