"""The application in this process, for tests of its routes."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import httpx

from penchant import Client, create_app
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


def client_of(service):
    """Through the application's own test client, whichever HTTP library that is built on."""

    def forward(request):
        headers = dict(request.headers)
        reply = service.http.request(
            request.method, str(request.url), content=request.content, headers=headers
        )
        return httpx.Response(reply.status_code, content=reply.content)

    return Client("http://testserver", transport=httpx.MockTransport(forward))
