"""Checks the installed vLLM, or plants faults in a private server: the fire drill."""
