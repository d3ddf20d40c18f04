"""Real ranks on loopback, which stay up and run one job after another."""

import datetime
import multiprocessing
import os
import pickle
import traceback
from pathlib import Path

import shared_functions
from processes import HANG_SECONDS, linux_only

from anyattn._backends.cpu import kernels

needs_loopback = linux_only  # The interface is named "lo" there.

# Groups that skip ranks show that a place in the ring is not taken for a global rank.
MEMBERS = {1: [2], 2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}


class Cluster:
    def __init__(self, folder, size, members=None):
        self._members = members or {size: list(range(size))}
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed", "anyattn.distributed", "pytest"])
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, (folder / "store").as_uri(), rank, size, self._members)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def outcomes(self, job, arguments):
        """Runs `job(group, *arguments[r])` on each rank r; gives what it returned or raised."""
        pipes = [self._pipes[rank] for rank in self._members[len(arguments)]]
        for pipe, own in zip(pipes, arguments, strict=True):
            pipe.send_bytes(pickle.dumps((job, len(arguments), own)))
        return [self._outcome(pipe) for pipe in pipes]

    def run(self, job, arguments):
        outcomes = self.outcomes(job, arguments)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()

    def _outcome(self, pipe):
        if not pipe.poll(HANG_SECONDS):
            self.close()
            raise AssertionError("a rank hangs")
        try:
            return pickle.loads(pipe.recv_bytes())
        except EOFError as died:
            return died


def _load_in_turn(*arguments):
    """The ranks need each kernel at the same moment, and would all compile it."""
    import fcntl

    with open(Path(os.environ["ANYATTN_CACHE_DIR"], "turn"), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return shared_functions.load(*arguments)


def _serve(pipe, store, rank, size, members):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    kernels.load = _load_in_turn
    timeout = datetime.timedelta(seconds=HANG_SECONDS / 2)
    dist.init_process_group("gloo", store, timeout, size, rank)
    groups = {
        count: None if count == size else dist.new_group(ranks, timeout)
        for count, ranks in members.items()
    }
    while True:
        job, count, arguments = pickle.loads(pipe.recv_bytes())
        try:
            outcome = job(groups[count], *arguments)
        except Exception as error:
            traceback.print_exc()
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))
