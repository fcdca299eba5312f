"""Stopping whatever would write to a server, at the socket and before it is encrypted.

Every HTTP client in Python ends up here. A request that only reads is sent. Any other is dropped,
and the client reads an empty "200 OK" that never came from the server, so the script goes on.
"""

import contextlib
import functools
import io
import os
import re
import sys
import weakref
from typing import Any

from .patching import Patches, after_import
from .stops import Stops

_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/\d\.\d\r?\n((?:[^\r\n]+\r?\n)*)")
_READING_METHODS = ("GET", "HEAD", "OPTIONS", "PROPFIND", "CONNECT")
_READING_REQUESTS = (
    r"POST [^/]*(/.*)?/api/.+/paths-info(/.*)?",  # the hub's sizes and hashes of files
    r"POST .*/git-upload-pack",  # a fetch, despite its name
    # Signing in, before a download from cloud storage.
    r"POST ([^/]*|.*/oauth2?(/v[\d.]+)?)/token",
    r"POST sts\.[^/]*amazonaws\.com(\.cn)?/",
    r"PUT [^/]*/latest/api/token",
)
# TLS and SOCKS only carry requests, which are judged when they are written into them.
_TUNNEL = re.compile(rb"\x16\x03|\x05[\x01-\x03]\x00|\x04\x01")
_DNS_PORT = 53
_RENDEZVOUS = "torch.distributed.elastic.rendezvous"
_ANSWER = (
    b'HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json\r\nETag: "0"\r\n'
    b"Content-Length: %d\r\n\r\n%s"
)


def install(folder: str, stops: Stops) -> None:
    guard = _Guard(folder, stops)
    after_import("socket", guard.watch_sockets)
    after_import("ssl", guard.watch_tls)
    after_import("asyncio.sslproto", guard.watch_asyncio)
    after_import("OpenSSL.SSL", guard.watch_pyopenssl)


class _Guard:
    """A "connection" is a socket, or an object that encrypts for one."""

    def __init__(self, folder: str, stops: Stops) -> None:
        self._folder, self._stops, self._wrap = folder, stops, Patches().wrap
        self._reading: weakref.WeakSet[Any] = weakref.WeakSet()
        self._answers: weakref.WeakKeyDictionary[Any, io.BytesIO] = weakref.WeakKeyDictionary()

    def watch_sockets(self, socket: Any) -> None:
        for name in ("send", "sendall", "sendto"):
            self._wrap(socket.socket, name, self._send)
        self._wrap(socket.socket, "sendmsg", self._send_parts)
        self._wrap(socket.socket, "recv", self._receive)
        self._wrap(socket.socket, "recv_into", self._receive_into)
        self._wrap(socket.socket, "listen", self._listen)
        socket.socket.sendfile = socket.socket._sendfile_use_send

    def watch_tls(self, ssl: Any) -> None:
        self._wrap(ssl.SSLSocket, "send", self._send)
        for kind in (ssl.SSLSocket, ssl.SSLObject):
            self._wrap(kind, "write", self._send)
            self._wrap(kind, "read", self._decrypt)
        # HTTP/2 compresses the method, so clients are made to agree on HTTP/1.1.
        self._wrap(
            ssl.SSLContext,
            "set_alpn_protocols",
            lambda original, context, names: original(context, [n for n in names if n != "h2"]),
        )

    def watch_asyncio(self, sslproto: Any) -> None:
        """Makes asyncio read the faked answer, since it decrypts only when real bytes arrive."""

        def write(original: Any, protocol: Any, data: Any) -> None:
            original(protocol, data)
            if protocol._extra.get("ssl_object") in self._answers:
                read = getattr(protocol, "_do_read", None)  # from Python 3.11
                protocol._loop.call_soon(read or functools.partial(protocol.data_received, b""))

        self._wrap(sslproto.SSLProtocol, "_write_appdata", write)

    def watch_pyopenssl(self, ssl: Any) -> None:
        for name in ("send", "sendall", "write"):
            self._wrap(ssl.Connection, name, self._send)
        self._wrap(ssl.Connection, "recv", self._receive)
        self._wrap(ssl.Connection, "recv_into", self._receive_into)

    def _send(self, original: Any, connection: Any, data: Any, *args: Any, **options: Any) -> Any:
        address = args[-1] if args and isinstance(args[-1], tuple) else None
        if self._may_send(connection, data, address):
            return original(connection, data, *args, **options)
        return memoryview(data).nbytes

    def _send_parts(self, original: Any, connection: Any, parts: Any, *args: Any) -> Any:
        def send(_: Any, data: bytes, *args: Any) -> Any:
            return original(connection, [data], *args)

        return self._send(send, connection, b"".join(parts), *args)

    def _receive(self, original: Any, connection: Any, size: int, *args: Any) -> Any:
        if answer := self._answers.get(connection):
            return answer.read(size)
        return original(connection, size, *args)

    def _receive_into(
        self, original: Any, connection: Any, buffer: Any, *args: Any, **options: Any
    ) -> Any:
        if answer := self._answers.get(connection):
            return answer.readinto(buffer)
        return original(connection, buffer, *args, **options)

    def _decrypt(self, original: Any, connection: Any, len: int = 1024, buffer: Any = None) -> Any:
        if answer := self._answers.get(connection):
            return answer.read(len) if buffer is None else answer.readinto(buffer)
        return original(connection, len, buffer)

    def _listen(self, original: Any, server: Any, *args: Any) -> None:
        """A server that the script runs itself is inside the sandbox."""
        original(server, *args)
        if isinstance(address := server.getsockname(), tuple):
            os.close(os.open(self._listening_file(address), os.O_CREAT | os.O_WRONLY, 0o600))

    def _listening_file(self, address: Any) -> str:
        return f"{self._folder}/listening-{address[0]}-{address[1]}"

    def _is_own_server(self, address: Any, here: Any) -> bool:
        is_local = address[0] == here[0] or address[0].startswith("127.")
        hosts = (address[0], "0.0.0.0", "::") if is_local else ()
        return any(os.access(self._listening_file((host, address[1])), os.F_OK) for host in hosts)

    def _may_send(self, connection: Any, data: Any, peer: Any) -> bool:
        if connection in self._answers:  # the rest of a stopped request
            return False
        socket = sys.modules["socket"]
        if hasattr(connection, "getsockname"):
            if connection.family not in (socket.AF_INET, socket.AF_INET6):
                return True
            try:
                here, peer = connection.getsockname(), peer or connection.getpeername()
            except OSError:  # It is not connected, and sending will say so.
                return True
            if peer[1] == _DNS_PORT or any(self._is_own_server(end, here) for end in (here, peer)):
                return True
        elif connection.server_side:
            return True
        start = bytes(memoryview(data).cast("B")[:65536])
        if request := _REQUEST.match(start):
            method, target, headers = (part.decode("latin-1") for part in request.groups())
            return self._allow_or_fake(connection, method, target, headers)
        if not start or connection in self._reading:
            return True
        if _TUNNEL.match(start):
            self._reading.add(connection)
            return True
        # In any other protocol (mail, SSH, a database) there is no telling a read from a write.
        what = f"{peer[0]}:{peer[1]}" if peer else str(connection.server_hostname)
        if getattr(connection, "type", None) == socket.SOCK_DGRAM:
            self._stops.add("data", what)  # Nobody waits for a datagram to arrive.
            return False
        raise self._stops.refusal("data", what)

    def _allow_or_fake(self, connection: Any, method: str, target: str, headers: str) -> bool:
        host = re.search(r"(?im)^host: *(\S+)", headers)
        place = target.partition("://")[2] if target[0] != "/" else f"{host and host[1]}{target}"
        request = f"{method} {place.partition('?')[0]}"
        is_reading = method in _READING_METHODS and not re.search(r"(?im)^upgrade:", headers)
        if is_reading or re.fullmatch("|".join(_READING_REQUESTS), request) or _in_rendezvous():
            self._reading.add(connection)
            return True
        # S3's clients would parse the body of these answers as XML.
        body = b"" if method in ("PUT", "DELETE") else b"{}"
        if re.search(r"[?&](uploads|uploadId=[^&]*|delete)=?$", target) and method == "POST":
            body = b"<Result><UploadId>0</UploadId></Result>"
        self._answers[connection] = io.BytesIO(_ANSWER % (len(body), body))
        if isinstance(connection, (socket := sys.modules["socket"]).socket):
            with contextlib.suppress(OSError):  # Blocks more data, and wakes any select().
                socket.SocketType.shutdown(connection, socket.SHUT_RDWR)
        self._stops.add("request", request)
        return False


def _in_rendezvous() -> bool:
    """PyTorch's stores are native and never come here, but its etcd backend speaks HTTP."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_RENDEZVOUS):
        frame = frame.f_back
    return frame is not None
