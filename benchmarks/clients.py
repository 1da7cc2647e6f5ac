"""Libraries that import ONNX Runtime: the time of each one's own call under the launcher, over its time without.

Each runs in two processes, which take turns on the same inputs. No input is used twice, and the first ones only warm
up. NEURUN_SEQUENCE_MODELS names the folder with the models; a client that lacks its package or its model is left out.
"""

import sys
import time

import common
import numpy as np

from support.clients import CLIENTS, Client, lacking

PAUSE = 0.1  # seconds; the other runtime's threads spin for a while after its call


def main() -> None:
    parser = common.parser(__doc__, CLIENTS)
    parser.add_argument("--warm-up", type=int, default=5, metavar="N")
    parser.add_argument("--calls", type=common.count, default=20, metavar="N")
    arguments = parser.parse_args()
    table = common.Table("client", "ONNX Runtime, ms", "neurun-py, ms", "median ratio", "ratio of sums")
    for name in arguments.names:
        if missing := lacking(name):
            print(f"{name} needs {', '.join(missing)}", file=sys.stderr)
            continue
        with Client(name, on_neurun=False) as theirs, Client(name, on_neurun=True) as ours:
            seconds = []
            for seed in range(arguments.warm_up + arguments.calls):
                for client in (theirs, ours):
                    time.sleep(PAUSE)
                    seconds.append(client(seed)[1])
        peer, own = np.reshape(seconds, (-1, 2))[arguments.warm_up :].T
        times = [common.milliseconds(np.median(each)) for each in (peer, own)]
        table.row(name, *times, np.median(own / peer), own.sum() / peer.sum())


if __name__ == "__main__":
    main()
