import pytest

from tests.docs.snippets import ROOT

pytestmark = pytest.mark.slow

_FOR_THE_SDK_ITSELF = {"holder", "create", "on_queue_state_change"}


@pytest.mark.parametrize("client", ["ServiceClient", "TrainingClient", "SamplingClient", "RestClient"])
def test_the_page_says_how_every_public_method_stands(client):
    import tinker

    page = (ROOT / "docs" / "reference" / "sdk.md").read_text(encoding="utf-8")
    methods = {name.removesuffix("_async") for name in vars(getattr(tinker, client)) if not name.startswith("_")}
    assert [name for name in methods - _FOR_THE_SDK_ITSELF if f"`{name}`" not in page] == []
