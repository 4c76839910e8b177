"""Two ranks that talk through NCCL on one GPU. NCCL allows that if each claims a host of its own."""

import os
import subprocess

import pytest


def run_pair(build, *second_flags):
    pipes = [os.pipe(), os.pipe()]
    ranks = []
    for rank, flags in enumerate([(), second_flags]):
        ends = (pipes[rank][0], pipes[1 - rank][1])
        env = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        command = [build / "link_probe", str(rank), *map(str, ends), *flags]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        ranks.append(subprocess.Popen(command, env=os.environ | env, pass_fds=ends, text=True, **streams))
    try:
        return [(*rank.communicate(timeout=60), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
        for end in [*pipes[0], *pipes[1]]:
            os.close(end)


@pytest.fixture(autouse=True)
def on_a_gpu(device):
    if device != "cuda":
        pytest.skip("NCCL is for GPUs")


def test_the_first_collectives_may_be_captured(build):
    for out, log, status in run_pair(build):
        assert (status, out) == (0, "10 11\n10 11\n"), log


def test_a_dead_peer_ends_the_other_rank(build):
    (out, log, status), _ = run_pair(build, "die")
    assert (status, out) == (1, "10 11\n") and "NCCL lost another rank" in log, log
