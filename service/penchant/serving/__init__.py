"""Serving policy: which model answers, and whether there is room. It knows nothing of HTTP."""
