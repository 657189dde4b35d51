"""Conversations are read whole in every layout and format."""

import io
import json

import pandas as pd
import pyarrow.json
import pyarrow.parquet
import pytest
from chats import CASES, TOK, answers, loaders, rows, texts, turns, under, with_masks
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_lmfast import FastChatDataLoaders, SourceError

TOOLS = under("tools")


def schema(name, key):
    return {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}


def layouts(system, contents, value):
    "One conversation in each layout: with a tool call in its first exchange, unless `value` is None."
    plain, functions = turns(*contents), [schema("tide", "pier")]
    first = [{"role": "system", "content": system}, plain[0]]
    shared = [{"from": {"user": "human", "assistant": "gpt"}[t["role"]], "value": t["content"]} for t in plain]
    if value is None:
        history = [list(contents[i : i + 2]) for i in range(0, len(contents) - 2, 2)]
        return [
            {"messages": first + plain[1:]},
            {"System": system, "Conversations": shared},
            {"system": system, "instruction": contents[-2], "input": "", "output": contents[-1], "history": history},
        ]
    call = {"name": "tide", "arguments": {"pier": value}}
    as_text = call | {"arguments": json.dumps(call["arguments"])}
    tools = [{"type": "function", "function": function} for function in functions]

    def messages(reply_role, **calling):
        return [*first, {"role": "assistant", **calling}, {"role": reply_role, "content": "high"}, *plain[1:]]

    exchange = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "high"}]
    return [
        {"messages": messages("tool", tool_calls=[{"type": "function", "function": call}]), "tools": tools},
        {"messages": messages("tool", content=None, tool_calls=[{"function": as_text}]), "tools": tools},
        {"messages": messages("function", function_call=as_text), "functions": functions},
        {"system": system, "conversations": [shared[0], *exchange, *shared[1:]], "tools": json.dumps(functions)},
    ]


words = st.lists(st.sampled_from(["sail", " ", "\n", "é", '"', ",", "[", "{", "7", "\\"]), max_size=4)
words = words.map(lambda parts: "a" + "".join(parts))


@settings(max_examples=8)
@given(words, st.lists(st.tuples(words, words), min_size=2, max_size=3), st.none() | words)
def test_every_layout_in_every_format_gives_the_same_ids_and_mask(system, exchanges, value):
    records = layouts(system, [content for pair in exchanges for content in pair], value)
    expected = rows(records[:1], TOOLS)
    rendered = TOOLS.apply_chat_template(records[0]["messages"], records[0].get("tools"), return_dict=True)
    assert expected[0][0] == rendered.input_ids
    for record in records:
        df = pd.DataFrame([record])
        df.to_json("t.json", orient="records")
        # pyarrow 15 sorts a dict's keys as it writes them, unless it is given their order by its JSON reader.
        pyarrow.parquet.write_table(pyarrow.json.read_json(io.BytesIO(json.dumps(record).encode())), "t.parquet")
        df.to_csv("python.csv", index=False)
        cells = {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in record.items()}
        pd.DataFrame([cells]).to_csv("json.csv", index=False)
        for source in "t.json", "t.parquet", "python.csv", "json.csv", pd.read_parquet("t.parquet"):
            assert rows(source, TOOLS) == expected, (source, texts(source, TOOLS))


def test_history_context_and_keys_in_any_case_are_read():
    assert answers(CASES / "history.json") == ["The sail.</turn>The oars.</turn>", "Yes.</turn>"]
    for options in {}, {"prompt_col": "instruction", "answer_col": "response"}:
        assert "Which pier?\n\nThe ferry leaves" in texts(CASES / "context_response.jsonl", **options)[0]
    assert "It bears acorns." in texts(CASES / "capital_input.csv")[0]
    assert (
        "What moves the boat?" in texts(CASES / "turns_with_text.jsonl", prompt_col="request", answer_col="response")[0]
    )


def test_named_columns_and_a_list_in_memory():
    df = pd.DataFrame([{"persona": "Be brief.", "task": "Add", "numbers": "1 2", "reply": "3"}])
    columns = {"prompt_col": ["task", "numbers"], "answer_col": "reply", "system_col": "persona"}
    chat = turns("Be brief.", "Add\n\n1 2", "3", roles=["system", "user", "assistant"])
    from_df = FastChatDataLoaders.from_df(df, tok=TOK, valid_pct=0, **columns)
    from_list = FastChatDataLoaders.from_list([chat], tok=TOK, valid_pct=0)
    assert with_masks(from_df.train.store) == with_masks(from_list.train.store)


@pytest.mark.parametrize("file", ["string_arguments.jsonl", "call_and_observation.json", "older_function_call.jsonl"])
def test_a_call_is_learned_and_its_reply_is_seen(file, capsys):
    (learned,) = answers(CASES / file, TOOLS)
    assert learned.startswith('CALL tide {"pier": "north"}</turn>')
    assert "4.5" not in learned
    loaders(CASES / file, TOOLS).show_batch()
    shown = capsys.readouterr().out
    assert "⟦CALL tide" in shown
    assert ("4.5" in shown) == (file != "string_arguments.jsonl")


def test_a_call_from_parquet_has_only_its_own_arguments():
    calls = [{"name": "tide", "arguments": {"pier": "north"}}, {"name": "bake", "arguments": {"minutes": 20}}]
    chats = [[*turns("Go"), {"role": "assistant", "tool_calls": [{"function": call}]}] for call in calls]
    pd.DataFrame({"messages": chats}).to_parquet("t.parquet")
    assert answers("t.parquet", TOOLS) == ['CALL tide {"pier": "north"}</turn>', 'CALL bake {"minutes": 20}</turn>']


@pytest.mark.parametrize(
    "data", [[{"text": "Paris", "type": "LOC"}, {"text": "Ann"}], [{"from": "Paris", "to": "Rome"}]]
)
def test_an_answer_that_is_data_is_learned_as_its_json(data):
    for answer in data, json.dumps(data):
        for record in {"prompt": "Find", "completion": answer}, turns("Find", answer):
            assert answers([record]) == [f"{json.dumps(data)}</turn>"]


def test_what_is_learned_follows_train_on_and_each_turns_weight():
    chat = turns("One?", "1", "Two?", "2")
    assert answers([chat], train_on="last") == ["2</turn>"]
    assert answers([chat], train_on="all") == texts([chat])
    for mark in {"weight": 0}, {"train": False}, {"loss_mask": 0}:
        assert answers([[chat[0], chat[1] | mark, *chat[2:]]]) == ["2</turn>"]
    with pytest.raises(ValueError, match="'first'"):
        loaders([chat], train_on="first")


def test_records_without_an_answer_and_bad_examples_are_skipped_and_counted():
    good = {"prompt": "Two?", "completion": "2"}
    with pytest.warns(UserWarning, match=r"2 records.*answer"):
        assert answers([good, turns("Hi"), good | {"completion": "<think>Hm</think> "}]) == ["2</turn>"]
    with pytest.warns(UserWarning, match=r"1 record.*bad"):
        assert answers([good | {"label": True}, {"prompt": "Two?", "completion": "3", "label": 0}]) == ["2</turn>"]
    with pytest.raises(SourceError, match="no conversation"):
        loaders([turns("Hi")])


@pytest.mark.parametrize(
    ("record", "contents"),
    [
        (
            {"instruction": "Say", "input": "Who?", "context": "Ann did", "output": "Ann"},
            ["Say\n\nWho?\n\nAnn did", "Ann"],
        ),
        ({"instruction": "Translate", "prompt": "oui", "response": "yes"}, ["Translate\n\noui", "yes"]),
        (
            {"instruction": "Translate", "input": "oui", "prompt": "# Translate oui #", "output": "yes"},
            ["# Translate oui #", "yes"],
        ),
        ({"messages": turns("One?", "1", "Two?"), "response": "2"}, ["One?", "1", "Two?", "2"]),
        ({"prompt": "One?", "completion": turns("One?", "1")}, ["One?", "1"]),
        ({"prompt": "One?", "completion": {"role": "assistant", "content": "1"}}, ["One?", "1"]),
        ({"prompt": "Names?", "completion": []}, ["Names?", "[]"]),
        ({"prompt": "Who?", "completion": {"name": "Ann", "age": None}}, ["Who?", '{"name": "Ann", "age": null}']),
        (
            {"prompt": "Who?", "completion": [{"name": "Ann", "role": "user"}]},
            ["Who?", '[{"name": "Ann", "role": "user"}]'],
        ),
    ],
)
def test_every_part_of_a_record_is_read_once(record, contents):
    assert texts([record]) == texts(pd.DataFrame([record])) == texts([turns(*contents)])


def test_turns_that_pandas_saved_as_an_array_and_other_names_for_arguments():
    chat = turns("Is {a} {b}?", "Yes.", "And?", "No.")
    pd.DataFrame({"messages": [chat]}).to_parquet("t.parquet")
    pd.read_parquet("t.parquet").to_csv("t.csv", index=False)
    assert rows("t.csv") == rows([chat])
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "args": {"pier": "north"}}]}
    assert answers([[*turns("Go"), call]], TOOLS) == ['CALL tide {"pier": "north"}</turn>']
