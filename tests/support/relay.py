"""An HTTP relay in front of a server on loopback, which counts requests and can delay or break them."""

import contextlib
import http.client
import http.server
import socket
import threading
import time
from dataclasses import dataclass
from email.message import Message

CHUNK_BYTES = 1 << 20


@dataclass
class Request:
    number: int  # from 0
    method: str
    path: str
    headers: Message
    moved_bytes: int = 0  # of both bodies

    def __repr__(self):
        return f"{self.method} {self.path} {self.headers['Range'] or ''} ({self.moved_bytes} bytes)"


@dataclass
class Answer:
    """The relay's own, in place of the server's."""

    status: int
    code: str
    message: str = ""


RESET = "the connection breaks before the server sees the request"
LOSE = "the server does it, and its answer is lost"
CUT = "the answer's body ends halfway"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream)
        self.buffer = memoryview(bytearray(CHUNK_BYTES))
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(self.upstream):
            super().handle()

    def _copy(self, source, size, send):
        while size:
            if not (count := source.readinto(self.buffer[:size])):
                raise ConnectionError
            self.noted.moved_bytes += count
            send(self.buffer[:count])
            size -= count

    def _begin_answer(self, status, headers, size):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", size)
        self.end_headers()

    def _answer_itself(self, answer, size):
        self._copy(self.rfile, size, len)
        body = f"<Error><Code>{answer.code}</Code><Message>{answer.message}</Message></Error>".encode()
        self._begin_answer(answer.status, [], len(body))
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _pass_on(self, fate, size):
        self.upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() != "expect":
                self.upstream.putheader(name, value)
        self.upstream.endheaders()
        self._copy(self.rfile, size, self.upstream.send)
        answer = self.upstream.getresponse()
        if fate == LOSE or (fate == CUT and not answer.length):
            answer.read()
            raise ConnectionError
        body = answer.read() if answer.length is None else b""
        self._begin_answer(answer.status, answer.getheaders(), answer.getheader("Content-Length", len(body)))
        self.wfile.write(body)
        self._copy(answer, (answer.length or 0) // (2 if fate == CUT else 1), self.wfile.write)
        if fate == CUT:
            raise ConnectionError
        answer.read()
        if answer.status >= 400:  # a server may hang up after a refusal
            self.upstream.close()

    def _relay(self):
        relay, size = self.server, int(self.headers["Content-Length"] or 0)
        with relay.passing(self) as self.noted:
            time.sleep(relay.delay)
            fate = relay.rule(self.noted)
            if fate == RESET:
                raise ConnectionError
            (self._answer_itself if isinstance(fate, Answer) else self._pass_on)(fate, size)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay


class Relay(http.server.ThreadingHTTPServer):
    """`rule(request)` gives each request's fate: None to pass it on, RESET, LOSE, CUT or an Answer."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, endpoint, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.delay = endpoint.removeprefix("http://"), delay
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self._changed, self._in_flight = threading.Condition(), 0
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextlib.contextmanager
    def passing(self, handler):
        with self._changed:
            request = Request(len(self.requests), handler.command, handler.path, handler.headers)
            self.requests.append(request)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
        try:
            yield request
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    def reset(self, rule=lambda request: None):
        """Waits for the requests in flight, and counts afresh."""
        with self._changed:
            assert self._changed.wait_for(lambda: not self._in_flight, 60)
            self.requests, self.most_in_flight, self.rule = [], 0, rule

    @property
    def moved_bytes(self):
        return sum(request.moved_bytes for request in self.requests)
