from unittest.mock import Mock

import pytest
from docker.errors import APIError

from lab.host import Host


def test_a_pause_is_repeated_only_when_the_freezer_gave_up():
    answers = [APIError("", explanation=text) for text in ("unable to freeze", "is not running")]
    container = Mock(**{"pause.side_effect": [answers[0], None, answers[1]]})
    host = Host("pg1", "127.0.0.1", container)
    host.pause()
    assert container.pause.call_count == 2
    with pytest.raises(APIError, match="not running"):
        host.pause()
