"""Load tests against a running server. Only the locustfile imports locust, because gevent patches Python."""

from pathlib import Path

LOCUSTFILE = Path(__file__).parents[1] / "locustfile.py"
