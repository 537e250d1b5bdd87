"""Just enough HTTP/1.1 for a client that sends one request at a time on each connection."""

import asyncio
import json
from http import HTTPStatus


class ApiError(Exception):
    def __init__(self, status, message):
        self.status = status
        kind = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}.get(status)
        kind = kind or HTTPStatus(status).phrase
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": status}}


class Connection(asyncio.Protocol):
    """Calls `await handle(connection)` for each request, and cancels it if the client leaves."""

    def __init__(self, handle, keep_alive_s):
        self._handle, self._keep_alive_s = handle, keep_alive_s
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()
        self._pending = None  # the handler's task, or the timer that closes an idle connection

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if self._pending:
            self._pending.cancel()

    def data_received(self, data):
        if isinstance(self._pending, asyncio.TimerHandle):
            self._pending.cancel()
        self._buffer += data
        end = self._buffer.find(b"\r\n\r\n")
        if end < 0:
            return
        first, *lines = self._buffer[:end].decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        total = end + 4 + int(headers.get("content-length", 0))
        if len(self._buffer) < total:
            return
        self.arrived = self._loop.time()
        self.method, target, _ = first.split(" ")
        self.path, self.headers, self.body = target.partition("?")[0], headers, self._buffer[end + 4 : total]
        del self._buffer[:total]
        self._pending = self._loop.create_task(self._answer())

    async def _answer(self):
        try:
            await self._handle(self)
        except ApiError as error:
            self.send_json(error.body, error.status)
        except Exception as error:
            self.send_json(ApiError(500, repr(error)).body, 500)
            raise
        if self.headers.get("connection", "").lower() == "close":
            self.transport.close()
        self._pending = self._loop.call_later(self._keep_alive_s, self.transport.close)

    def send(self, body, content_type="text/plain; charset=utf-8", status=200):
        self.transport.write(_head(status, content_type, f"content-length: {len(body)}") + body)

    def send_json(self, value, status=200):
        self.send(to_json(value), "application/json", status)

    def begin_stream(self):
        self.transport.write(_head(200, "text/event-stream; charset=utf-8", "transfer-encoding: chunked"))

    def write(self, frames):
        if not self.transport.is_closing():
            self.transport.write(frames)


END_OF_STREAM = b"0\r\n\r\n"


def to_json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def frame(data):
    """One server-sent event as an HTTP chunk."""
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _head(status, content_type, framing):
    line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
    return f"{line}\r\ncontent-type: {content_type}\r\n{framing}\r\n\r\n".encode()
