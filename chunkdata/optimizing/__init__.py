"""`optimize` and `tokenize`: samples computed once, and kept in files.

Each describes its `Work` and calls `job.run_job`. That claims the folder (`output.py`), and shares
the inputs among the ranks and their writers (`scheduling.py`, `writer.py`).
"""
