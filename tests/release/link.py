"""A connection to the daemon at $ATTND_SOCKET, written from docs/protocol.md."""

import fcntl
import mmap
import os
import socket

import msgpack


class Link:
    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.connect(os.environ["ATTND_SOCKET"])
        self.hello = self.call("hello", version=1)
        fd = os.memfd_create("link", os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, 1 << 20)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.memory, self.buffer = mmap.mmap(fd, 0), self.call("buffer_share", [fd])["handle"]
        os.close(fd)

    def ask(self, verb, /, fds=(), **arguments):
        """Returns the error and the results."""
        socket.send_fds(self.socket, [msgpack.packb([0, 1, verb, [arguments]])], fds)
        return msgpack.unpackb(self.socket.recv(65536))[2:]

    def call(self, verb, /, fds=(), **arguments):
        error, results = self.ask(verb, fds, **arguments)
        assert error is None, error
        return results

    def tensor(self, offset=0):
        return {"buffer": self.buffer, "offset": offset, "dtype": "fp32", "shape": [1, 1, 1, 8]}

    def op(self):
        return {"q": self.tensor(), "k": self.tensor(), "v": self.tensor(), "out": self.tensor(64)}

    def report(self, name):
        size = self.call("inspect", report=name, buffer=self.buffer)["bytes"]
        return msgpack.unpackb(self.memory[:size])
