import pytest
from fastapi import HTTPException

from engine.api.common.links import SignedLink


def test_a_link_holds_until_it_expires_and_only_under_its_secret():
    fresh, stale = (
        SignedLink.signed(b"secret", "file", "ada", "tinker://a/b/c", lifetime_s) for lifetime_s in (60, -2)
    )
    fresh.verify(b"secret", "file")
    with pytest.raises(HTTPException, match="expired"):
        stale.verify(b"secret", "file")
    with pytest.raises(HTTPException, match="not made by this server"):
        fresh.verify(b"another", "file")
