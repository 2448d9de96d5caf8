"""For an httpx client that many threads share."""

import threading

import httpx


class PoolPerThread(httpx.BaseTransport):
    """httpcore's one pool may close a connection that it has just given to another thread."""

    def __init__(self, **options: object) -> None:
        self._options = options
        self._pools: dict[int, httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if (thread := threading.get_ident()) not in self._pools:
            self._pools[thread] = httpx.HTTPTransport(verify=False, trust_env=False, **self._options)
        return self._pools[thread].handle_request(request)

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()
