import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from engine.api.chat.conversation import Message
from engine.api.chat.templates.jinja import Jinja, TemplateError

VARIABLES = {"d": {"a": 1, "items": 2, "_b": 3, "none": None}}
NAMESPACE = "{% set n = namespace(a=false, s='x{}', l=[1], d=d) %}"


@pytest.mark.parametrize(
    "expression",
    [
        *("d.a", "d._b", "d.none", "d.absent is defined", "d.items() | length", "d.absent.deeper", "d.pop('a')"),
        *("n.a", "n.s.format(1)", "n.l", "n.d.a", "n.absent is defined", "n.l.append(2)", "n.__class__ is defined"),
    ],
)
def test_an_attribute_is_what_the_sandbox_alone_gives(expression):
    source = NAMESPACE + "{{ " + expression + " }}"
    try:
        # With a comment, this is another template, which has a sandbox of its own.
        [expected], _ = render_jinja_template([[{"role": "user"}]], chat_template=source + "{# #}", **VARIABLES)
    except Exception:
        with pytest.raises(TemplateError):
            Jinja(source, {}).render([Message("user")], (), VARIABLES)
    else:
        assert Jinja(source, {}).render([Message("user")], (), VARIABLES) == expected
