import socket

import pytest

from engine.bench.child_server import ChildServer
from engine.records.errors import StartupError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("address", "message"), [("127.0.0.1:{port}", "cannot be joined"), ("head", "HOST:PORT")])
def test_a_wrong_address_stops_the_server_with_one_line(tiny_model, tmp_path, address, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = address.format(port=deaf.getsockname()[1])
        flags = ["--base-model", str(tiny_model), "--placement", "ray", "--ray-address", address]
        with pytest.raises(StartupError, match=f"Ray at {address} .*{message}"):
            ChildServer(tmp_path / "data", tmp_path / "log", flags).start()
    assert "Traceback" not in (tmp_path / "log").read_text()
