"""An agent that keeps a PostgreSQL cluster writable through etcd."""

__version__ = "0.1.0"
