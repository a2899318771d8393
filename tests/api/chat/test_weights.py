import base64

import pytest

from engine.api.chat.weights import parsed_handle


@pytest.mark.parametrize("text", [b"{}", b"[1]", b"\xff", b'{"a":' + b"[" * 200_000], ids=lambda text: repr(text[:8]))
def test_a_model_name_that_only_looks_like_a_samplers_handle_is_none(text):
    assert parsed_handle(base64.urlsafe_b64encode(text).decode()) is None
