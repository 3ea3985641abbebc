import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from ha.cli.check import check

CONFIGS = Path(__file__).parent / "configs"
SECURED = str(CONFIGS / "secured.yml")


def run(*arguments, **environ):
    return CliRunner().invoke(check, arguments, env=environ, catch_exceptions=False)


def test_each_value_is_shown_with_its_origin():
    result = run(SECURED, "--json", PATRONI_NAME="db-b")
    assert result.exit_code == 0
    rows = {
        row["key"]: (row["value"], row["origin"]) for row in json.loads(result.output)["values"]
    }
    assert rows["name"] == ("db-b", "PATRONI_NAME")
    assert rows["scope"] == ("billing", f"{SECURED}:2")
    assert rows["ttl"] == (40, f"bootstrap.dcs, {SECURED}:40")
    assert rows["primary_start_timeout"] == (60, f"bootstrap.dcs, {SECURED}:41")
    assert rows["loop_wait"] == (10, "default")
    assert rows["synchronous_mode"] == ("quorum", "default for a new cluster")
    assert rows["synchronous_mode_strict"] == ("auto", "default for a new cluster")
    assert "sync_strict_auto" not in rows
    assert rows["postgresql.parameters.work_mem"] == ("16MB", f"{SECURED}:67")
    assert rows["postgresql.parameters.wal_keep_size"] == ("512MB", f"bootstrap.dcs, {SECURED}:50")


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_no_password_is_shown(options):
    output = run(
        SECURED, *options, PATRONI_REWIND_USERNAME="r", PATRONI_REWIND_PASSWORD="s3cret"
    ).output
    assert "postgresql.authentication.rewind.password" in output
    assert "s3cret" not in output


def test_what_the_host_lacks_is_only_a_warning(tmp_path):
    (tmp_path / "ca.pem").touch()
    result = run(
        SECURED,
        "--quiet",
        PATRONI_POSTGRESQL_BIN_DIR=str(tmp_path),
        PATRONI_RESTAPI_CAFILE=str(tmp_path / "ca.pem"),
    )
    assert result.exit_code == 0
    assert f"pg_rewind not found in {tmp_path}" in result.output
    assert "restapi.certfile: /tls/rest.pem is missing or unreadable" in result.output
    assert "backup_tool.command: program backup-tool not found" in result.output
    assert "restapi.cafile" not in result.output


def test_an_invalid_file_exits_1_with_the_key_that_was_meant(tmp_path):
    path = tmp_path / "node.yml"
    path.write_text((CONFIGS / "minimal.yml").read_text().replace("restapi", "rest_api"))
    result = run(str(path))
    assert result.exit_code == 1
    assert "did you mean restapi?" in result.output
    assert f"error: {path}: restapi: is required" in result.output
    assert json.loads(run(str(path), "--json").output)["valid"] is False
