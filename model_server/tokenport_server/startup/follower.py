"""The process of a rank after the first. It makes the calls that come on its standard input, and dies with that."""

import logging
import os
import pickle
import threading
from queue import SimpleQueue
from typing import IO

from tokenport_telemetry.logs import set_up_logs

logger = logging.getLogger("tokenport_server.engine")


def _listen(pipe: IO[bytes], inbox: "SimpleQueue[bytes]") -> None:
    """The pipe closes however the first rank ends. This thread then ends the process, even in mid-step."""
    try:
        while True:
            inbox.put(pickle.load(pipe))  # the bytes of another pickle, which may need imports
    finally:
        os._exit(0)


def _follow(inbox: "SimpleQueue[bytes]") -> None:
    import torch

    from tokenport_server.errors import MemoryShortage, StartupError, is_out_of_memory, one_line
    from tokenport_server.startup.link import Link
    from tokenport_server.startup.loading import open_checkpoint
    from tokenport_server.startup.parallel import Rank

    options, orders, port = pickle.loads(inbox.get())
    link = Link(orders.rank, options.tensor_parallel, port)
    try:
        torch.set_num_threads(orders.threads)
        checkpoint = open_checkpoint(options)
        rank = Rank(checkpoint.source(orders.device, orders.dtype), checkpoint.quantization, orders, link)
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else one_line(error)
        link.report(cause, isinstance(error, MemoryShortage) or is_out_of_memory(error))
        threading.Event().wait()  # the first rank says it, and ends all
    link.report()
    link.join(orders.device, orders.whole.hidden)
    torch.set_num_threads(1)
    while True:
        method, arguments = pickle.loads(inbox.get())
        getattr(rank, method)(*arguments)


def main() -> None:
    set_up_logs()
    logging.basicConfig(format="%(levelname)s: %(message)s")  # unless they are JSON
    inbox: SimpleQueue[bytes] = SimpleQueue()
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    try:
        _follow(inbox)
    except Exception:
        logger.exception("A rank crashed")
    os._exit(1)


if __name__ == "__main__":
    main()
