"""What a command says when something between it and the server goes wrong."""

import socket
import threading

import pytest

from engine.cli import main


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (b"413 Too Large\r\nContent-Length: 6\r\n\r\n<html>", "answered 413: Too Large, which is not from warmloop"),
        (b"502 Bad Gateway\r\nContent-Length: 2\r\n\r\n[]", "answered 502: Bad Gateway"),
        (b"200 OK\r\nContent-Length: 100\r\n\r\n{", "broke off"),
        (b"200 OK\r\nContent-Length: 6\r\n\r\n<html>", "no warmloop answers"),
    ],
)
def test_a_proxys_refusal_or_a_broken_reply_is_named(reply, complaint):
    def answer():
        with proxy.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(b"HTTP/1.1 " + reply)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(SystemExit, match=complaint):
            main(["status", "--url", f"127.0.0.1:{proxy.getsockname()[1]}"])
