"""A loopback TCP proxy that makes a network misbehave on request."""

import ctypes
import queue
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress

from tests.servers.process import LOOPBACK

POSTGRES_COMMIT_REPLY = b"C\x00\x00\x00\x0bCOMMIT\x00"
SO_ATTACH_FILTER = 26
OVERLAP = 256  # Bytes kept from the last read, so that a marker split between two reads is still seen.


class Proxy:
    """Forwards `port` to `server_port`. `tripped` is set once an armed fault has happened; each happens once."""

    def __init__(self, server_port):
        self.server_port = server_port
        self.tripped = threading.Event()
        self.bytes_per_second = None
        """Of each connection, in each direction."""
        self.delay = 0
        """The seconds that bytes take in each direction, on connections that are made from now on."""
        self._sizes = []
        self._answers = []
        self._listener = socket.create_server((LOOPBACK, 0))
        self._listener.settimeout(0.1)
        self.port = self._listener.getsockname()[1]
        self._flowing = threading.Event()
        self._closing = threading.Event()
        self._links = set()
        self._marker = self._reply = None
        self._acceptor = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self):
        self.resume()
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._acceptor.join()
        self._listener.close()
        self.cut()
        self.resume()

    @property
    def bytes_moved(self):
        """In both directions, so far."""
        return sum(self._sizes)

    @property
    def round_trips(self):
        """How often, so far, the server has spoken after the client."""
        return len(self._answers)

    def pause(self):
        """Holds all bytes, in both directions, and leaves the connections open."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def cut(self):
        """Ends every open connection. New ones are still accepted."""
        for link in list(self._links):
            link.cut()

    def go_silent(self):
        """Every open connection loses all packets from now on, as when a firewall forgets it. New ones work."""
        for link in list(self._links):
            link.go_silent()

    def cut_at(self, marker):
        """Ends the first connection to carry `marker`, in either direction, before it is delivered."""
        self.tripped.clear()
        self._marker, self._reply = marker, None

    def swallow_commit_reply(self, after, reply=POSTGRES_COMMIT_REPLY):
        """On the connection that carries `after`, lets the next commit succeed, and cuts instead of replying."""
        self.tripped.clear()
        self._marker, self._reply = after, reply

    def _accept(self):
        while not self._closing.is_set():
            try:
                client, _ = self._listener.accept()
            except TimeoutError:
                continue
            threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection((LOOPBACK, self.server_port)) as server:
            link = _Link(client, server)
            self._links.add(link)
            replies = threading.Thread(target=self._pump, args=[link, server, client], daemon=True)
            replies.start()
            self._pump(link, client, server)
            replies.join()
            self._links.discard(link)

    def _pump(self, link, sender, receiver):
        seen = b""
        is_from_server = sender is link.sockets[1]
        with suppress(OSError), _sending(receiver, self.delay) as send:
            receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := sender.recv(65536):
                self._flowing.wait()
                if link.silent:
                    self._closing.wait()
                seen = seen[-OVERLAP:] + data
                if self._trips(link, seen, fresh=len(data)):
                    self._marker = None
                    self.tripped.set()
                    break
                if rate := self.bytes_per_second:
                    self._closing.wait(len(data) / rate)
                self._sizes.append(len(data))
                if is_from_server and link.awaits_answer:
                    self._answers.append(link)
                link.awaits_answer = not is_from_server
                send(data)
        link.cut()

    def _trips(self, link, seen, fresh):
        marker, reply = self._marker, self._reply
        if marker is None:
            return False
        if marker in seen:
            link.carried = marker
        # An earlier commit's reply may linger in the overlap: only one that ends in the fresh bytes counts.
        return link.carried == marker and (reply is None or reply in seen[-(fresh + len(reply) - 1) :])


@contextmanager
def _sending(receiver, delay):
    """Gives the function that sends bytes. Delayed ones travel side by side, so the delay does not limit their rate."""
    if not delay:
        yield receiver.sendall
        return
    under_way = queue.SimpleQueue()

    def deliver():
        with suppress(OSError):
            for due, data in iter(under_way.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                receiver.sendall(data)

    courier = threading.Thread(target=deliver, daemon=True)
    courier.start()
    try:
        yield lambda data: under_way.put((time.monotonic() + delay, data))
    finally:
        under_way.put(None)
        courier.join()


def drop_packets(end):
    """The kernel discards what comes for this socket, and so acknowledges nothing."""
    accept_nothing = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # BPF for "return 0".
    end.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HL", 1, ctypes.addressof(accept_nothing)))


class _Link:
    def __init__(self, *sockets):
        self.sockets = sockets
        self.carried = None
        self.silent = False
        self.awaits_answer = False

    def go_silent(self):
        self.silent = True
        for end in self.sockets:
            with suppress(OSError):
                drop_packets(end)

    def cut(self):
        for end in self.sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
