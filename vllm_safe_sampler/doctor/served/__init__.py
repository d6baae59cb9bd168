"""Runs the user's own configuration with audits, and names the option behind a fault there.

`search.py` decides which engines to start, and `run.py` is what each of their processes does.
"""
