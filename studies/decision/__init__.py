"""Calibrating a run, and choosing and scoring a threshold for referral."""
