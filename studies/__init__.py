"""Runs, and what is done with them: sweep, report, dashboard, attack, audit, review, calibrate, predict."""
