"""Starts the agent and connects it to the process's signals."""

import asyncio
import gc
import logging
import os
import signal
from pathlib import Path
from typing import Any

import uvloop

from ha import __version__
from ha.core.events import Signal
from ha.errors import HaError
from ha.etcd.client import EtcdClient
from ha.etcd.store import Store
from ha.rest.peers import Peers
from ha.rest.server import serve
from ha.runtime.agent import Agent
from ha.runtime.configuration import Configuration
from ha.runtime.logs import logging_to

log = logging.getLogger(__name__)


def run(path: Path | None) -> None:
    configuration = Configuration(path)
    if os.geteuid() == 0:
        raise HaError("PostgreSQL does not run as root: start ha as the owner of its data")
    with logging_to(configuration.config.log):
        configuration.recall()
        uvloop.run(_run(configuration))


async def _run(configuration: Configuration) -> None:
    config = configuration.config
    async with EtcdClient(config.etcd) as client, Peers(config) as peers:
        agent = Agent(configuration, Store(client, config.prefix), peers)
        await agent.prepare()
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_report_unless_hang_up)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, agent.signal, Signal.SHUT_DOWN)
        loop.add_signal_handler(signal.SIGHUP, agent.reload)
        async with serve(agent) as rest:
            agent.on_reload += [peers.reload, lambda _: rest.reload()]
            log.info("ha %s started as %s in %s", __version__, config.name, config.prefix)
            gc.freeze()  # what start-up built never needs another collection
            await agent.run()


def _report_unless_hang_up(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """HAProxy ends each TLS check with a reset, which uvloop would log with a traceback."""
    transport = context.get("transport")
    closed = "the handler is closed" in str(context.get("exception"))
    if transport is None or not (closed or transport.is_closing()):
        loop.default_exception_handler(context)
