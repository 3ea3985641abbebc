import tarfile

import pytest

from lab import images
from lab.engine import connect
from lab.errors import LabError


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({"postgres": 14}, "no PostgreSQL 14: choose one of 15, 16, 17, 18"),
        ({"patroni": "latest"}, "'latest' is not a Patroni release"),
        ({"patroni": "4.1.5 requests"}, "is not a Patroni release"),
    ],
)
def test_an_unknown_version_is_refused_before_docker_is_asked(versions, message):
    with pytest.raises(LabError, match=message):
        images.ensure_image(None, **versions, say=print)


def test_the_hash_follows_names_and_contents_but_not_order():
    digest = images._digest({"a": b"1", "b": b"2"})

    assert images._digest({"b": b"2", "a": b"1"}) == digest
    assert images._digest({"a": b"1", "b": b"3"}) != digest
    assert images._digest({"a": b"1", "c": b"2"}) != digest
    assert images._digest({"a": b"1b2"}) != digest


def test_the_source_tier_holds_packages_and_commands_but_no_bytecode():
    files = images._source_files()

    assert {"opt/lab/src/ha/errors.py", "opt/lab/src/lab/images.py"} <= files.keys()
    assert b"from ha.cli import main" in files["opt/lab/bin/ha"]
    assert b"from lab.cli import main" in files["opt/lab/bin/lab"]
    assert not [name for name in files if name.endswith((".pyc", "Dockerfile"))]


def test_only_scripts_are_executable():
    context = images._archive({"start": b"#!/bin/sh\n", "proxy.cfg": b"# settings\n"})

    with tarfile.open(fileobj=context) as archive:
        assert {entry.name: entry.mode for entry in archive} == {"start": 0o755, "proxy.cfg": 0o644}


def test_the_image_gets_our_dependencies_but_not_the_test_tools():
    requirements = images._requirements()

    assert "etcd3==0.12.0" in requirements
    assert not [line for line in requirements if line.startswith(("pytest", "patroni"))]


def test_an_upper_case_proxy_variable_reaches_apt(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid:3128")

    assert images._host_settings()["http_proxy"] == "http://proxy.invalid:3128"


def test_a_missing_certificate_bundle_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "gone.pem"))

    with pytest.raises(LabError, match=r"SSL_CERT_FILE \(.*gone\.pem\): No such file"):
        images._host_ca()


def test_no_docker_is_one_sentence_with_the_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")

    with pytest.raises(LabError, match=r"^Cannot reach Docker \(No such file or directory\): .*$"):
        connect()
