"""A TCP relay between two loopback ports, which stands in for a network or a load balancer."""
import queue
import socket
import threading
import time
from contextlib import suppress


def spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class Relay:
    """Passes connections to `self.port` on to the port `target`, and adds `round_trip` seconds to each exchange.

    Setting `target` affects only new connections. While it is None, they are closed at once. `bytes_returned`
    counts what the target has sent.
    """

    def __init__(self, target, round_trip=0):
        self.target, self.delay, self.connections = target, round_trip / 2, set()
        self.bytes_returned, self.lock = 0, threading.Lock()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]

    def __enter__(self):
        spawn(self.accept)
        return self

    def __exit__(self, *_):
        hang_up(self.listener)
        self.listener.close()
        self.cut()

    def cut(self):
        """Closes every connection, and refuses new ones until `target` is set again."""
        self.target = None
        for ends in self.connections.copy():
            hang_up(*ends)

    def accept(self):
        with suppress(OSError):
            while True:
                spawn(self.serve, self.listener.accept()[0])

    def serve(self, client):
        with client, suppress(OSError):
            if target := self.target:
                with socket.create_connection(("127.0.0.1", target)) as server:
                    self.connections.add((client, server))
                    spawn(self.copy, server, client, True)
                    self.copy(client, server)
                    self.connections.remove((client, server))

    def copy(self, source, sink, is_return=False):
        """Copies one direction of a connection, and closes both directions when that ends."""
        chunks = queue.SimpleQueue()

        def receive():
            with suppress(OSError):
                while chunk := source.recv(1 << 18):
                    if is_return:
                        with self.lock:
                            self.bytes_returned += len(chunk)
                    chunks.put((time.monotonic() + self.delay, chunk))
            chunks.put(None)

        spawn(receive)
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due, chunk in iter(chunks.get, None):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(chunk)
        hang_up(source, sink)
