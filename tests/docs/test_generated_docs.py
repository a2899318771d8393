import pytest

from tests.generated_docs import PAGES, regenerated


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_is_up_to_date(page):
    assert page.read_text(encoding="utf-8") == regenerated(page), "run `python -m tests.generated_docs`"
