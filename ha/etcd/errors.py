"""What can go wrong with a request to etcd."""

from ha.errors import HaError


class EtcdError(HaError):
    """etcd is unavailable, or the outcome is unknown: a write may still be applied later."""


class EtcdUnreachable(EtcdError):
    """No connection to a member could be made, so this copy of a request was never sent."""


class EtcdRefused(EtcdError):
    """etcd gave a definite no: a wrong password, a missing permission, an oversized request."""


class LeaseGone(EtcdRefused):
    """The lease has expired or was revoked."""
