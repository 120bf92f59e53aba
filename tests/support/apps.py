"""The application in this process, for tests of its routes."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

from penchant import create_app
from support.servers import Service, environment

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Using `httpx`")  # Starlette prefers httpx2, and works with either
    from fastapi.testclient import TestClient


def make_app(models, folder, env=None, **settings):
    """With its default store in `folder`, and none of the developer's own settings."""
    with patch.dict("os.environ", environment(**env or {}), clear=True):
        return create_app(**{"models": models, "store": f"sqlite:///{folder}/penchant.db"} | settings)


@contextmanager
def running(app, url="http://testserver"):
    """Like `Server`, but metrics are shared by all the applications of this process."""
    with TestClient(app, url) as http:
        service = Service()
        service.http = http
        yield service
