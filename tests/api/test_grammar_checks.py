from unittest.mock import AsyncMock

import anyio
import pytest

from engine.api.grammar.checks import GrammarChecks
from engine.api.grammar.lark import Grammar


@pytest.mark.anyio
async def test_a_grammar_that_one_user_has_sent_is_tried_again_for_the_next(monkeypatch):
    monkeypatch.setattr(anyio, "run_process", run := AsyncMock(wraps=anyio.run_process))
    checks, counts = GrammarChecks(), []
    for user in ("ada", "ada", "bob"):
        await checks.check(user, "response_format", Grammar('start: "a secret"', []))
        counts.append(run.call_count)
    assert counts == [1, 1, 2]
