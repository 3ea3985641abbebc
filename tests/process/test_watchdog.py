"""A plain file stands in for the device: a real one would reset the machine."""

import fcntl
import struct

import pytest

from ha.config.model import WatchdogConfig
from ha.guard.watchdog import WDIOC_SETTIMEOUT, Watchdog, WatchdogError


@pytest.fixture
def device(tmp_path):
    path = tmp_path / "watchdog"
    path.touch()
    return path


@pytest.fixture
def driver(monkeypatch):
    """Answers the ioctl like hardware whose shortest timeout is 10 s."""

    def ioctl(_, request, argument):
        assert request == WDIOC_SETTIMEOUT
        return struct.pack("i", max(10, *struct.unpack("i", argument)))

    monkeypatch.setattr(fcntl, "ioctl", ioctl)


def test_is_petted_and_closed_with_the_magic_character(device, driver):
    watchdog = Watchdog(WatchdogConfig("required", device))
    assert watchdog.usable
    assert device.read_bytes() == b""
    watchdog.open(25)
    watchdog.pet()
    assert (watchdog.active, watchdog.timeout) == (True, 25)
    watchdog.close()
    watchdog.pet()
    assert device.read_bytes() == b"11V"


def test_off_never_touches_the_device(device, driver):
    watchdog = Watchdog(WatchdogConfig("off", device))
    watchdog.open(25)
    watchdog.pet()
    assert (watchdog.usable, watchdog.active, device.read_bytes()) == (True, False, b"")


@pytest.mark.parametrize(("timeout", "cause"), [(5, "offers a timeout of 10 s"), (0, "too short")])
def test_a_timeout_that_cannot_be_kept_is_refused(device, driver, timeout, cause):
    watchdog = Watchdog(WatchdogConfig("required", device))
    watchdog.open(25)
    with pytest.raises(WatchdogError, match=cause):
        watchdog.open(timeout)
    assert device.read_bytes() == b"1V"


def test_a_file_that_is_no_watchdog_is_refused(device):
    with pytest.raises(WatchdogError, match="ioctl"):
        Watchdog(WatchdogConfig("required", device)).open(25)


def test_a_missing_device_matters_only_when_required(tmp_path):
    assert not Watchdog(WatchdogConfig("required", tmp_path / "missing")).usable
    automatic = Watchdog(WatchdogConfig("automatic", tmp_path / "missing"))
    automatic.open(25)
    assert (automatic.usable, automatic.active) == (True, False)
    assert "No such file" in automatic.problem
