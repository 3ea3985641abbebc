"""A Linux watchdog device, which resets the whole machine when it is not petted in time."""

import fcntl
import os
import struct

from ha.config.model import WatchdogConfig
from ha.errors import HaError

WDIOC_SETTIMEOUT = 0xC0045706
_SECONDS = struct.Struct("i")
_PET = b"1"
_MAGIC_CLOSE = b"V"  # without it, closing the device leaves it counting


class WatchdogError(HaError):
    """The watchdog is required and cannot be used."""


class Watchdog:
    """Failures raise `WatchdogError` in mode `required`; in `automatic` they only set `problem`."""

    def __init__(self, config: WatchdogConfig) -> None:
        self.timeout: int | None = None  # seconds, as the device has granted them
        self.problem: str | None = None
        self._config = config
        self._device: int | None = None

    @property
    def active(self) -> bool:
        return self._device is not None

    @property
    def usable(self) -> bool:
        """Whether the watchdog lets this node lead. Asking does not start the device."""
        required = self._config.mode == "required"
        return not required or self.active or os.access(self._config.device, os.W_OK)

    def open(self, timeout: int) -> None:
        """Starts the countdown, or changes its length, to at most `timeout` seconds."""
        if self._config.mode == "off":
            return
        if timeout < 1:
            self._fail(f"a timeout of {timeout} s is too short")
            return
        try:
            if self._device is None:
                self._device = os.open(self._config.device, os.O_WRONLY | os.O_NONBLOCK)
            answer = fcntl.ioctl(self._device, WDIOC_SETTIMEOUT, _SECONDS.pack(timeout))
        except OSError as error:
            self._fail(str(error.strerror))
            return
        (granted,) = _SECONDS.unpack(answer)
        if granted > timeout:
            self._fail(f"it offers a timeout of {granted} s where {timeout} s is the most allowed")
            return
        self.timeout, self.problem = granted, None
        self.pet()

    def pet(self) -> None:
        if self._device is not None:
            try:
                os.write(self._device, _PET)
            except OSError as error:
                self._fail(str(error.strerror))

    def close(self) -> None:
        """Stops the countdown, unless the driver was loaded with `nowayout`."""
        if self._device is None:
            return
        device, self._device, self.timeout = self._device, None, None
        try:
            os.write(device, _MAGIC_CLOSE)
        except OSError as error:
            self.problem = f"cannot stop the watchdog {self._config.device}: {error.strerror}"
        finally:
            os.close(device)

    def _fail(self, cause: str) -> None:
        self.close()
        self.problem = f"cannot use the watchdog {self._config.device}: {cause}"
        if self._config.mode == "required":
            raise WatchdogError(self.problem)
