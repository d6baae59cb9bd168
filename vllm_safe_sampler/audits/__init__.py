"""Catches output that is wrong but finite, by computing finished requests again.

`scheduler.py` picks requests and records their logprobs. `examiner.py` says which `jobs.py` to
run on one, `pacing.py` fits them between clients' requests, `worker.py` scores their rows, and
`judging.py` compares the scores. `offline.py` and `core.py` are the ways in.
"""
