"""The real Triton server on free loopback ports."""

import psutil

from pathembed.serving.triton_server.launcher import serve


def running_triton(*entries, like=None, **options):
    """A context manager that yields the server. `like`, an earlier server, lends its gRPC port."""
    port = int(like.grpc_url.rpartition(":")[2]) if like else 0
    options = {"start_timeout_s": 120} | options
    return serve(entries, grpc_port=port, http_port=0, metrics_port=0, **options)


def triton_process(server):
    """The `tritonserver` process, for tests that kill or suspend it."""
    (process,) = psutil.Process(server.pid).children()
    return process
