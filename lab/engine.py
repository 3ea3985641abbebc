"""The connection to the Docker engine, which is the lab's only way to its containers."""

import docker
from docker.errors import DockerException

from lab.errors import LabError

LABEL = "pg-ha-lab"

_POOL_SIZE = 32


def connect() -> docker.DockerClient:
    """Reach the engine that the `docker` command would: DOCKER_HOST, else the current context."""
    try:
        return docker.from_env(version="auto", max_pool_size=_POOL_SIZE)
    except DockerException as error:
        raise LabError(
            f"Cannot reach Docker ({_first_cause(error)}): "
            "start it, or check DOCKER_HOST and `docker context`."
        ) from error


def _first_cause(error: BaseException) -> str:
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
