"""Starts jobs by forking a process that has imported the libraries, which saves 8 s a rank.

It imports nothing of the project, so a job can run an edited copy of it.
"""

import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist

ONE_CPU = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "av",
        "diffusers.loaders.single_file_utils",
        "diffusers.models.autoencoders.autoencoder_kl",
        "diffusers.pipelines.wan.pipeline_wan",
        "matplotlib.backends.backend_agg",
        "matplotlib.figure",
        "omegaconf",
        "peft",
        "scipy.signal",
        "scipy.spatial",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.utils.tensorboard",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.dinov2.modeling_dinov2",
        "transformers.models.encodec.modeling_encodec",
        "transformers.models.t5.modeling_t5",
        "transformers.models.whisper.modeling_whisper",
    ]
)


def start(function, *arguments):
    with mock.patch.dict(os.environ, ONE_CPU):
        multiprocessing.forkserver.ensure_running()
    process = CONTEXT.Process(target=function, args=arguments)
    process.start()
    return process


def wait(processes, timeout):
    """As torchrun does, it signals the rest when one fails. Returns the first failure's status."""
    deadline = time.monotonic() + timeout
    status = 0
    running = {process.sentinel: process for process in processes}
    while running:
        ended = multiprocessing.connection.wait(running, max(deadline - time.monotonic(), 0))
        if not ended:
            for process in running.values():
                process.kill()
            raise TimeoutError
        process = running.pop(ended[0])
        process.join()
        if process.exitcode and not status:
            status = process.exitcode
            for other in running.values():
                other.terminate()
    return status


def _as_python(arguments, cwd, environment, logs):
    os.chdir(cwd)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    for descriptor, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, str(cwd))
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


class Job:
    """As `python ARGUMENTS` or, for several ranks, `torchrun ARGUMENTS`."""

    def __init__(self, arguments, cwd, ranks, logs):
        environments = [{}]
        if ranks > 1:
            self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            group = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(self.store.port),
                "WORLD_SIZE": str(ranks),
                "TORCHELASTIC_USE_AGENT_STORE": "True",
            }
            environments = [group | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
        arguments = list(map(str, arguments))
        self.ranks = [start(_as_python, arguments, cwd, env, logs) for env in environments]

    def poll(self):
        return next((rank.exitcode for rank in self.ranks if not rank.is_alive()), None)

    def wait(self, timeout):
        return wait(self.ranks, timeout)


def python(arguments, cwd, ranks, timeout):
    with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
        logs = stdout.name, stderr.name
        status = Job(arguments, cwd, ranks, logs).wait(timeout)
        return subprocess.CompletedProcess(arguments, status, *(Path(p).read_text() for p in logs))
