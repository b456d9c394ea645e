"""A TCP relay to a server on loopback, whose line can be cut."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, target_port, address="127.0.0.1"):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server((address, 0))
        self.address, self.port = self._listener.getsockname()
        self._sockets = set()
        self._is_cut = False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Whatever is sent vanishes, and neither side is told."""
        self._is_cut = True

    def mend(self):
        self._hang_up(*self._sockets)
        self._is_cut = False

    def close(self):
        self._hang_up(self._listener, *self._sockets)

    def _hang_up(self, *sockets):
        for each in sockets:
            self._sockets.discard(each)
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                self._sockets |= {near, far}
                if far.connect_ex(self._target):
                    self._hang_up(near, far)
                    continue
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not self._is_cut:
                    sink.sendall(data)
        self._hang_up(source, sink)
