"""What Penchant keeps about one HTTP request while it is answered."""

from collections.abc import Mapping
from functools import cached_property
from time import perf_counter

from starlette.types import Receive, Scope

from penchant.http.auth import Access, Guard
from penchant.http.bodies import BodyReader
from penchant.serving.refusals import Refusal
from penchant.serving.request import Caller
from penchant.serving.service import Service

EXCHANGE = "penchant.exchange"  # its key in the ASGI scope
ARRIVED = "penchant.arrived"  # in the scope, under `penchant serve`: when the request's last byte was read


class Exchange(Caller):
    request_id: str
    body = b""
    # The keys that an application checks in its own way, and whether this request is put to that check.
    overridden: Mapping[Access, bool] = {}

    def __init__(
        self, service: Service, guard: Guard, bodies: BodyReader, scope: Scope, receive: Receive
    ) -> None:
        super().__init__(scope.get(ARRIVED) or perf_counter())
        self.service = service
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._guard = guard
        self._bodies = bodies
        self._receive = receive

    def check_key(self, needed: Access) -> None:
        self._guard.check_key(needed, self.headers)

    def require(self, needed: Access) -> None:
        if needed not in self.overridden:
            self.check_key(needed)
        elif not self.overridden[needed]:
            raise Refusal("weak_key", "this caller may only score")

    @cached_property
    def may_read_history(self) -> bool:  # type: ignore[override]
        try:
            self.require(Access.FULL)
        except Refusal:
            return False
        return True

    async def read_body(self) -> None:
        self.body = await self._bodies.read(self, self.headers, self._receive)
        self.arrived = self.scope.get(ARRIVED) or perf_counter()

    async def gone(self) -> None:
        await self._receive()  # after the body, the only message is that of a closed connection
