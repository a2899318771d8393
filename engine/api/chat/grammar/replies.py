"""The grammar of a whole reply: free reasoning, then JSON or tool calls, in the form that the reply's parser reads."""

from collections.abc import Iterator, Mapping
from typing import Any

from engine.api.chat.formats import (
    INKLING_MESSAGE,
    INKLING_REASONING,
    INKLING_TEXT,
    MISTRAL_ARGUMENTS,
    MISTRAL_CALL_ID,
    CallFormat,
    Tags,
)
from engine.api.chat.grammar.lark import SPACE, Grammar, Lark, literal, one_of
from engine.api.chat.grammar.notations import GemmaValues, XmlParameters
from engine.api.chat.grammar.values import Enforce, JsonValues
from engine.api.chat.parsing.parser import ReplyPlan
from engine.records.errors import UserError

_NEWLINE = literal("\n")


def json_grammars(schema: dict[str, Any], field: str) -> Iterator[Grammar]:
    """Yields the one grammar of a text that is a JSON value."""
    lark = Lark({})
    yield lark.grammar(_answer(lark, schema, field))


def reply_grammars(plan: ReplyPlan, added_tokens: Mapping[str, int]) -> Iterator[Grammar]:
    """Yields grammars for a reply, of which the first that compiles is to be used.

    A tool that is not strict must never cause a refusal, so each grammar enforces less of such tools' schemas.
    """
    expected = plan.expected
    if expected.tools and plan.format.calls is None:
        raise UserError(
            f"{expected.grammar_field} is not supported with this model's tools: "
            "the form of its tool calls is not one that sampling can be held to"
        )
    if expected.must_call and not all(tool.strict for tool in expected.tools.values()):
        for enforce in (Enforce.POSSIBLE, Enforce.TYPES):
            try:
                yield _ReplyGrammar(plan, Lark(added_tokens), enforce).grammar()
            except UserError:
                continue  # If the fault is in a strict tool, the last grammar has it too.
    yield _ReplyGrammar(plan, Lark(added_tokens), Enforce.NOTHING).grammar()


def _answer(lark: Lark, schema: dict[str, Any], field: str) -> str:
    # The order of required properties is kept, since schemas put a field for thoughts before the one for the answer.
    return JsonValues(lark, schema, field, Enforce.ALL, keep_order=True).whole()


class _ReplyGrammar:
    """Writes one grammar. `unless_strict` says how much it enforces of the schemas of tools that are not strict."""

    def __init__(self, plan: ReplyPlan, lark: Lark, unless_strict: Enforce) -> None:
        self._plan = plan
        self._expected = expected = plan.expected
        self._lark = lark
        self._unless_strict = unless_strict
        self._answer = None
        if expected.json_schema is not None and not expected.must_call:
            self._answer = _answer(lark, expected.json_schema, expected.json_schema_field)

    def grammar(self) -> Grammar:
        form = self._plan.format.calls
        if form is CallFormat.HARMONY:
            return self._lark.grammar(self._harmony())
        if form is CallFormat.INKLING:
            return self._lark.grammar(self._inkling())
        if form is None or not self._expected.tools:
            assert self._answer
            return self._lark.grammar(self._after_reasoning(self._answer))
        return self._lark.grammar(
            self._after_reasoning(self._llama()) if form is CallFormat.LLAMA else self._tagged(form)
        )

    def _after_reasoning(self, reply: str, early_call: tuple[Tags, str] | None = None) -> str:
        """Puts free reasoning before a reply. The prompt may have opened it, or closed it to switch it off.

        `early_call` has a call's markers and the rule for all that follows the first. A model may start a call without
        closing its reasoning, and that call is held to its schema like any other.
        """
        lark = self._lark
        tags = self._plan.format.reasoning
        prompt = self._plan.prompt.rstrip()
        if tags is None or prompt.endswith(tags.close.rstrip()):
            return reply
        reply = lark.rule(reply)
        if early_call:
            (call_opening, _), calls = early_call
            closed = f"{lark.text_through(tags.close, avoiding=call_opening)} {SPACE} {reply}"
            unclosed = (
                f"{lark.text_through(call_opening, avoiding=tags.close)} {calls} ({lark.markers(tags.close)} {SPACE})?"
            )
            rest = one_of([closed, unclosed])
        else:
            rest = f"{lark.text_through(tags.close)} {SPACE} {reply}"
        return rest if prompt.endswith(tags.open.rstrip()) else one_of([f"{lark.markers(tags.open)} {rest}", reply])

    def _tagged(self, form: CallFormat) -> str:
        """Returns the rule for replies in which a marker opens each call."""
        lark = self._lark
        (opening, closing) = form.tags
        parallel = self._expected.parallel_calls
        if form is CallFormat.GEMMA:
            body = one_of(f"{literal(f'call:{name}')} {rule}" for name, rule in self._arguments(GemmaValues))
        elif form is CallFormat.MISTRAL:
            between = f"({lark.markers(MISTRAL_CALL_ID)} /[A-Za-z0-9]{{9}}/)? {lark.markers(MISTRAL_ARGUMENTS)}"
            body = one_of(f"{literal(name)} {between} {rule}" for name, rule in self._arguments(JsonValues))
        elif form in (CallFormat.JSON_LIST, CallFormat.MISTRAL_LIST):
            call = lark.rule(one_of(self._json_calls("arguments")))
            body = f'" "? "[" {call} {f"(/, ?/ {call})*" if parallel else ""} "]"'
        elif form is CallFormat.XML:
            functions = self._arguments(XmlParameters)
            call = one_of(literal(f"<function={name}>\n") + f" {rule}" for name, rule in functions)
            body = f"{_NEWLINE} {call} {literal('</function>')} {_NEWLINE}"
        else:
            body = f"{_NEWLINE} {one_of(self._json_calls('arguments'))} {_NEWLINE}"
        body = lark.rule(f"{body} {lark.markers(closing)}" if closing else body)
        further = f"({_NEWLINE}? {lark.markers(opening)} {body})*" if parallel else ""
        # Some models end every call with a line break, which must not force them to make another.
        calls = lark.rule(f"{body} {further} {_NEWLINE}?")
        if self._expected.must_call or self._answer:
            reply = one_of([f"{lark.markers(opening)} {calls}", *filter(None, [self._answer])])
        else:
            reply = one_of([lark.text_without(opening), f"{lark.text_through(opening)} {calls}"])
        return self._after_reasoning(reply, (form.tags, calls))

    def _llama(self) -> str:
        """Returns the rule for Llama's replies, of which any that starts like a call must be one."""
        tag = self._lark.markers(CallFormat.LLAMA.tags.open)
        replies = [f"{tag}? {call}" for call in self._json_calls("parameters")]
        if not self._expected.must_call:
            call_like = r'/(?s:.*)<\|python_tag\|>(?s:.*)|\s*\{\s*("type":\s*"function",\s*)?"name":(?s:.*)/'
            replies.append(self._answer or self._lark.terminal(f"/(?s:.+)/ & ~{call_like}"))
        return one_of(replies)

    def _harmony(self) -> str:
        """Returns the rule for gpt-oss's replies. It leaves out <|call|>, which is an end-of-text token."""
        lark = self._lark

        def message(channel: str) -> str:
            header = lark.markers("<|channel|>", channel, "<|message|>")
            return f"({header} {lark.text_through('<|end|>')} {lark.markers('<|start|>', 'assistant')})?"

        kind = f"({literal(' ')} {lark.markers('<|constrain|>')}? {literal('json')})? {lark.markers('<|message|>')}"
        replies = []
        for name, rule in self._arguments(JsonValues):
            channel = f"{lark.markers('<|channel|>')} {literal('commentary')}"
            recipient = literal(f" to=functions.{name}")
            replies.append(f"{one_of([f'{channel} {recipient}', f'{recipient} {channel}'])} {kind} {rule}")
        if not self._expected.must_call:
            answer = self._answer or lark.text_without("<|start|>")
            replies.append(f"{lark.markers('<|channel|>', 'final', '<|message|>')} {answer}")
        # gpt-oss may tell the user what it is about to do.
        preamble = "" if self._expected.must_call or self._answer else message("commentary")
        return f"{message('analysis')} {preamble} {one_of(replies)}"

    def _inkling(self) -> str:
        """Returns the rule for Inkling's replies, whose first message the prompt has begun."""
        lark = self._lark
        opening, closing = CallFormat.INKLING.tags
        start, end = lark.markers(INKLING_MESSAGE), lark.markers(closing)
        replies = []
        text = f"{lark.markers(INKLING_TEXT)} {lark.text_through(closing)}"
        is_free = not (self._expected.must_call or self._answer)
        if self._expected.tools:
            call = lark.rule(one_of(self._inkling_calls(opening)) + f" {end}")
            further = f"({start} {call})*" if self._expected.parallel_calls else ""
            preamble = f"({text} {start})?" if is_free else ""
            replies.append(f"{preamble} {call} {further}")
        if not self._expected.must_call:
            replies.append(text if is_free else f"{lark.markers(INKLING_TEXT)} {self._answer} {end}")
        return f"({lark.markers(INKLING_REASONING)} {lark.text_through(closing)} {start})? {one_of(replies)}"

    def _inkling_calls(self, opening: str) -> Iterator[str]:
        for name, arguments in self._arguments(JsonValues):
            start = literal(f'{{"name":{literal(name)},"args":')
            yield f"{literal(name)} {self._lark.markers(opening)} {start} {arguments} {literal('}')}"

    def _arguments(self, notation: type[JsonValues]) -> Iterator[tuple[str, str]]:
        """Yields each tool's name, and the rule for its arguments."""
        for field, tool in self._expected.tools.items():
            schema = {"additionalProperties": False} if tool.parameters is None else tool.parameters
            values = notation(self._lark, schema, field, Enforce.ALL if tool.strict else self._unless_strict)
            yield tool.name, self._lark.rule(values.arguments())

    def _json_calls(self, key: str) -> Iterator[str]:
        for name, arguments in self._arguments(JsonValues):
            # The lexer takes the longest match and never backtracks. So beside free text a call starts with one lexeme,
            # and beside other JSON with those that JSON has.
            start = ["{", '"name"', ": ", literal(name), ", ", literal(key), ": "]
            lexemes = ["".join(start)] if self._answer is None else start
            yield " ".join([*map(literal, lexemes), arguments, literal("}")])
