from unittest.mock import AsyncMock

import anyio
import pytest

from engine.api.chat.grammar.checks import GrammarChecks
from engine.api.chat.grammar.lark import Grammar


@pytest.mark.anyio
async def test_a_grammar_that_one_user_has_sent_is_tried_again_for_the_next(monkeypatch):
    monkeypatch.setattr(anyio, "run_process", run := AsyncMock(wraps=anyio.run_process))
    checks, counts = GrammarChecks(), []
    for user in ("ada", "ada", "bob"):
        await checks.first_that_compiles(user, "response_format", iter([Grammar('start: "a secret"', [])]))
        counts.append(run.call_count)
    assert counts == [1, 1, 2]
