"""Runs on every rank: judges the logits and reports to the engine."""
