"""The program that the child process runs. It imports nothing of ours, so that it starts quickly.

A message is its length and a pickle. A request is (graph, inputs), and its answer (outputs, failure).
"""

import fcntl
import os
import pickle
import resource
import socket
import struct
import sys

LENGTH = struct.Struct("<Q")


def die_with(lifeline: int) -> None:
    """Have the kernel send SIGIO, which is fatal, once the parent's end closes: in mid-run too."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def serve(channel: socket.socket) -> None:
    from tosa_tools.tosa_reference_model import GraphStatus, run

    with channel.makefile("rb") as requests:
        while header := requests.read(LENGTH.size):
            graph, inputs = pickle.loads(requests.read(*LENGTH.unpack(header)))
            try:
                outputs, status = run(graph, inputs, tosa_level="EIGHTK")
                failure = "" if status == GraphStatus.TOSA_VALID else status.name
            except (ValueError, RuntimeError, MemoryError) as error:
                outputs, failure = [], f"{type(error).__name__}: {error}"
            answer = pickle.dumps(([output.tobytes() for output in outputs], failure))
            channel.sendall(LENGTH.pack(len(answer)) + answer)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    die_with(int(sys.argv[2]))
    serve(socket.socket(fileno=int(sys.argv[1])))
