"""A node's configuration, after the files and the environment have been read and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ha.core.settings import Settings, Tags


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Login:
    username: str
    password: str | None = field(default=None, repr=False)
    libpq: Mapping[str, str] = field(default_factory=dict, repr=False)  # sslmode, sslcert, ...


@dataclass(frozen=True, slots=True)
class Tls:
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    key_password: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class EtcdConfig:
    urls: tuple[str, ...]  # scheme://host:port
    tls: Tls = Tls()
    login: Login | None = None


@dataclass(frozen=True, slots=True)
class RestConfig:
    listen: Address
    connect_address: Address
    login: Login | None = None
    tls: Tls = Tls()  # HTTPS when there is a certificate
    verify_client: Literal["none", "optional", "required"] = "none"
    ciphers: str | None = None
    allowlist: tuple[str, ...] = ()  # addresses, networks and host names
    allowlist_include_members: bool = False
    extra_headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def api_url(self) -> str:
        return f"{'https' if self.tls.cert else 'http'}://{self.connect_address}/patroni"


@dataclass(frozen=True, slots=True)
class CtlConfig:
    """How this node calls other members' REST ports, with `restapi`'s values filled in."""

    tls: Tls = Tls()
    insecure: bool = False
    login: Login | None = None


@dataclass(frozen=True, slots=True)
class Method:
    """A way to fill a data directory: `initdb`, `basebackup`, or a user's command."""

    name: str
    command: tuple[str, ...] = ()  # empty for the two built-in methods
    options: tuple[str, ...] = ()  # as arguments: "--encoding=UTF8"
    keep_data: bool = False
    no_params: bool = False
    no_leader: bool = False
    keep_existing_recovery_conf: bool = False
    recovery_conf: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class BootstrapConfig:
    dcs: Mapping[str, Any] = field(default_factory=dict)  # as the user wrote it
    method: Method = Method("initdb")
    pg_hba: tuple[str, ...] = ()
    post_bootstrap: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class PostgresConfig:
    """The local `postgresql` section laid over the one in `/config`."""

    listen_hosts: tuple[str, ...]
    port: int
    connect_address: Address
    data_dir: Path
    config_dir: Path
    pgpass: Path
    superuser: Login
    replication: Login
    rewind: Login  # the superuser when none is configured
    bin_dir: Path | None = None
    bin_names: Mapping[str, str] = field(default_factory=dict)
    database: str = "postgres"
    proxy_address: Address | None = None
    custom_conf: Path | None = None
    # Complete: with Patroni's defaults, listen_addresses, port and cluster_name.
    parameters: Mapping[str, str] = field(default_factory=dict)
    recovery_conf: Mapping[str, str] = field(default_factory=dict)
    pg_hba: tuple[str, ...] = ()
    pg_ident: tuple[str, ...] = ()
    use_unix_socket: bool = False
    use_unix_socket_repl: bool = False
    use_pg_rewind: bool = False
    use_slots: bool = True
    remove_data_directory_on_rewind_failure: bool = False
    remove_data_directory_on_diverged_timelines: bool = False
    clone_methods: tuple[Method, ...] = (Method("basebackup"),)
    callbacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    pre_promote: tuple[str, ...] = ()
    before_stop: tuple[str, ...] = ()
    pg_ctl_timeout: float = 60


@dataclass(frozen=True, slots=True)
class PermanentSlot:
    name: str
    database: str | None = None  # set for a logical slot, with the plugin
    plugin: str | None = None


@dataclass(frozen=True, slots=True)
class WatchdogConfig:
    mode: Literal["off", "automatic", "required"] = "off"
    device: Path = Path("/dev/watchdog")
    safety_margin: float = 5


@dataclass(frozen=True, slots=True)
class LogConfig:
    level: str = "INFO"
    format: str = "%(asctime)s %(levelname)s: %(message)s"
    dateformat: str | None = None
    dir: Path | None = None
    file_size: int = 25_000_000
    file_num: int = 4
    max_queue_size: int = 1000
    loggers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Config:
    """What is in force on one node: its own files joined with one revision of `/config`."""

    scope: str
    name: str
    prefix: str  # "/service/demo/"
    etcd: EtcdConfig
    rest: RestConfig
    postgres: PostgresConfig
    ctl: CtlConfig = CtlConfig()
    bootstrap: BootstrapConfig | None = None  # None: this node never creates a cluster
    settings: Settings = field(default_factory=Settings)
    slots: tuple[PermanentSlot, ...] = ()
    ignore_slots: tuple[Mapping[str, str], ...] = ()
    tags: Tags = field(default_factory=Tags)
    published_tags: Mapping[str, Any] = field(default_factory=dict)  # for the member key and REST
    watchdog: WatchdogConfig = WatchdogConfig()
    log: LogConfig = LogConfig()
    notes: tuple[str, ...] = ()  # values that were adjusted, ignored or easily misread
    unsupported: tuple[str, ...] = ()  # keys of `/config` with which the agent must not start


@dataclass(frozen=True, slots=True)
class ClientConfig:
    """What a command needs to find a cluster and call its members."""

    scope: str
    prefix: str
    etcd: EtcdConfig
    ctl: CtlConfig = CtlConfig()
    name: str | None = None
    rest: RestConfig | None = None
