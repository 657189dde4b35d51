"""Under any chat template, each part of a conversation is in its row or is named in an error."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from chats import CASES, answers, loaders, texts, turns, under
from tiny import PLAIN, chat_tok

from fastai_lmfast import SourceError
from fastai_lmfast.text.chat import ChatTemplate, Template
from fastai_lmfast.text.huggingface_spec import huggingface_spec

ARGUMENTS = {"pier": "north", "hours": 31}
PROPERTIES = {"pier": {"type": "string", "description": "Which"}, "hours": {"type": "integer", "description": "When"}}
SCHEMA = {"name": "tide", "description": "The level", "parameters": {"type": "object", "properties": PROPERTIES}}
CALLING = {
    "tools": [{"type": "function", "function": SCHEMA}],
    "messages": [
        *turns("Is it in?"),
        {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}}]},
        *turns("4.5 metres", "It is high.", roles=["tool", "assistant"]),
    ],
}
PARTS = [
    (CASES / "baker.jsonl", ["Answer as a baker."]),
    (CASES / "reasoning.jsonl", ["Add the pairs."]),
    ([turns("Be brief.", "Two?", "Two.", roles=["developer", "user", "assistant"])], ["Be brief."]),
    ([turns("Two?", "<think>Count them.</think>Two.")], ["Count them."]),
    ([CALLING], ["tide", "north", "4.5 metres", "It is high."]),
]


def assert_nothing_is_dropped(tok):
    for source, parts in PARTS:
        try:
            (text,) = texts(source, tok)
        except SourceError as e:
            text = str(e)
            assert "refuses it" in text or any(part in text for part in parts) or "tool turn" in text, text
        else:
            assert all(part in text for part in parts), text


@pytest.mark.parametrize("template", ["plain", "tools", "late_system", "no_end", "forgets", "strict"])
def test_nothing_is_dropped_in_silence(template):
    assert_nothing_is_dropped(under(template))


def test_what_is_plain_is_put_right():
    assert "Answer as a baker." in texts(CASES / "baker.jsonl", under("late_system"))[0]
    assert answers(CASES / "two_answers.jsonl", under("no_end")) == ["The sail.</s>The oars.</s>"]
    wants_text = (CASES / "tools.jinja").read_text().replace("f.arguments | tojson", "'' + f.arguments")
    assert answers(CASES / "string_arguments.jsonl", chat_tok(wants_text)) == ['CALL tide {"pier": "north"}</turn>']


def test_a_templates_variables_and_its_date():
    tok = chat_tok("{{ strftime_now('%d %b %Y') }}{{ ' Think.' if enable_thinking is not false }}" + PLAIN)
    chat = [turns("Two?", "2")]
    assert texts(chat, tok)[0].startswith("01 Jan 2025 Think.<s>")
    assert texts(chat, tok, template_kwargs={"enable_thinking": False})[0].startswith("01 Jan 2025<s>")
    with pytest.raises(ValueError, match="'thinks'"):
        loaders(chat, tok, template_kwargs={"thinks": False})


def test_the_text_that_is_rendered_is_linear_in_turns(monkeypatch):
    n_turns, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda s, t, *a, **k: n_turns.append(len(t)) or render(s, t, *a, **k))
    assert answers([turns(*["Two?", "2"] * 500)]) == ["2</turn>" * 500]
    assert sum(n_turns) < 2100


TRL = find_spec("trl")
REAL = sorted((Path(TRL.origin).parent / "chat_templates").glob("*.jinja")) if TRL else []
SPECIAL = r"<[|｜][^<>\s{}'\"]+>|<\w+\|>|</?(?:\w+_of_\w+|think|tool_call|user|assistant|system)>|\[/?[A-Z_]{4,}\]"


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", REAL or [pytest.param(None, marks=pytest.mark.skip("needs trl"))], ids=lambda f: f and f.stem
)
def test_a_real_template_learns_a_chat_a_stop_token_and_a_call(file):
    tok = chat_tok(source := file.read_text())
    tok.add_tokens(sorted(set(re.findall(SPECIAL, source))), special_tokens=True)
    stops = tuple(tok.convert_ids_to_tokens(ChatTemplate(huggingface_spec(tok)).end_of_turn()))
    (learned,) = answers(CASES / "two_answers.jsonl", tok)
    first, second = learned.split("The oars.")
    assert ("The sail." in first, "boat" in learned, "wind" in learned) == (True, False, False), learned
    assert any(stop in first.partition("The sail.")[2] for stop in stops), learned
    assert second.rstrip().endswith(stops), learned
    assert_nothing_is_dropped(tok)
    if "tool_calls" in source and "tools" in source:
        call, _ = (learned := answers([CALLING], tok)[0]).split("It is high.")
        assert "4.5" not in learned, learned
        assert not re.match(r"[^<\s]*>", call), learned  # it starts in no tag's middle
        assert any(stop in call for stop in stops), learned
        # As JSON, as Python or in tags, each key is followed by its value, with nothing escaped.
        for key, value in ARGUMENTS.items():
            assert re.search(rf"{key}[^\\]{{1,40}}?{value}", call), learned
