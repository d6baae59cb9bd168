"""Verdicts, errors and reports: what every process agrees on. Imports no vLLM."""
