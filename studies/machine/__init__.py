"""Fitting a process and its Trainer to the machine or cluster that it runs on."""
