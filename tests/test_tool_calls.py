"""The parser of replies: known forms, any cutting of any text, and the work that it takes."""

import json
import sys
from itertools import groupby, pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from strata_nb.errors import PromptError
from strata_nb.weights import tool_calls
from strata_nb.weights.tool_calls import ReplyParser, gather, split_reply, typed

TYPES = {"s": "string", "i": "integer", "n": "number", "b": "boolean", "a": "array", "o": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}, {"name": "bare"}]
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


def xml(name="f", /, **arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def as_json(name="f", /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def call(name="f", /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def parts_of(pieces, thinking=False, tools=TOOLS):
    """The parts in order, with neighbours of one kind joined."""
    parser = ReplyParser(thinking, tools)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed("", last=True)
    return [gather(run) for _, run in groupby(parts, lambda part: part.kind)]


@pytest.mark.parametrize(
    ("reply", "inside", "expected"),
    [
        ("Hm.\n</think>\n\n  Hi \n", True, ("Hm.", "  Hi \n", [])),
        ("\nHm, so </thi", True, ("Hm, so </thi", "", [])),
        ("\n<think>\nHm.</think>Hi", False, ("Hm.", "Hi", [])),
        ("<think>Hm.</think><think>Hi</think>", True, ("Hm.", "<think>Hi</think>", [])),
        ("\n Write <think> or </think> <", False, ("", "\n Write <think> or </think> <", [])),
        (f"Say {xml()}?</think>No.", True, (f"Say {xml()}?", "No.", [])),
        (f"</think>\n\nOne.\n\n{xml(i=1)}\n{as_json('bare')}\n", True, ("", "One.", [call(i=1), call("bare")])),
        (f"A\n{xml()}\nB", False, ("", "A\nB", [call()])),
        (f"Use <tool_call>, so: {xml()}", False, ("", "Use <tool_call>, so:", [call()])),
        (xml(s="\n  a </parameter> b</think>\n"), False, ("", "", [call(s="\n  a </parameter> b</think>\n")])),
        ('<tool_call>{"name": "f", "arguments": "{\\"i\\": 1}"}</tool_call>', False, ("", "", [call(i=1)])),
        ('<tool_call>[{"arguments": {"s": "Paris"}, "name": "f"}]', False, ("", "", [call(s="Paris")])),
        ('<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "bare"}]', False, ("", "", [call(), call("bare")])),
    ],
)
def test_a_reply_is_taken_apart(reply, inside, expected):
    assert split_reply(reply, thinking=inside, tools=TOOLS)[:3] == expected
    assert parts_of(reply, inside) == parts_of([reply], inside)


@pytest.mark.parametrize(
    "body",
    [
        "", "[]", "null", '{"name": "f", "arguments": [1]}', '{"name": ["f"]}', '{"name": "other"}', '{"name": "f"',
        '{"name": "f", "arguments": {"n": NaN}}', '{"name": "f", "arguments": {"n": 1e999}}',
        "<function=other></function>",
        "<function=f>words</function>", "<function=f><parameter=s>a</function>", "<function=f></function> and",
        "<function=f>\n<parameter=s>\na\n<parameter=i>\n1\n</parameter>\n</function>",
        pytest.param("[" * 10**5, id="deep"),
    ],
)  # fmt: skip
def test_a_malformed_call_stays_text(body):
    reply = f"So: \n<tool_call>{body}</tool_call>\n"
    assert split_reply(reply, tools=TOOLS) == ("", reply, [], "stop")


@pytest.mark.parametrize("reply", [xml(s="a", i=1), as_json(s="a"), '<|tool_call|>[{"name": "f"}]'])
def test_a_call_is_text_until_it_is_whole_and_without_tools(reply):
    for end in range(len(reply)):
        assert split_reply(reply[:end], "length", tools=TOOLS) == ("", reply[:end], [], "length")
    assert split_reply(reply) == ("", reply, [], "stop")
    assert [split_reply(reply, reason, tools=TOOLS)[3] for reason in ("stop", "length")] == ["tool_calls", "length"]


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("007", {"type": "string"}, "007"), ("true", {"type": "string"}, "true"), ('"a"', {"type": "string"}, '"a"'),
        ("True", {"type": "boolean"}, True), ("1", {"type": "boolean"}, "1"), ("2", {"type": "number"}, 2),
        ("2.5", {"type": "integer"}, "2.5"), ("1", {"enum": ["1", "2"]}, "1"), ("[1]", None, [1]), ("a", {}, "a"),
        ("12", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "12"), ("None", {"type": ["integer", "null"]}, None),
        ('{"a": 1}', {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]}, {"a": 1}),
    ],
)  # fmt: skip
def test_a_value_is_typed_by_its_schema(text, schema, expected):
    assert repr(typed(text, schema)) == repr(expected)


def test_a_tool_needs_a_name():
    with pytest.raises(PromptError, match="Each tool"):
        ReplyParser(tools=["f"])


FRAGMENTS = [
    *tool_calls._TAGS, "<function=f>", "</function>", "<parameter=i>", "</parameter>", "<", "</", "<tool", "_call>",
    "\n", " ", "\u2028", "a", "1", "🪨", '"', "[", '{"name": "f"}', xml(i=1), as_json(s="a"),
]  # fmt: skip
replies = st.lists(st.sampled_from(FRAGMENTS), max_size=16).map("".join)
words = st.text('ab1 \n<>/"\\{é🪨', max_size=8)
keys = st.sampled_from(["type", "enum", "anyOf", "string", "name"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


@seeded
@given(replies, st.booleans(), st.sampled_from([None, TOOLS]), st.lists(st.integers(0, 200), max_size=6))
def test_any_cutting_gives_the_same_parts(reply, inside, tools, cuts):
    pieces = [reply[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert parts_of(pieces, inside, tools) == parts_of(reply, inside, tools) == parts_of([reply], inside, tools)
    thinking, text, calls, _ = split_reply(reply, thinking=inside, tools=tools)
    if not inside and not calls and not reply.lstrip().startswith("<think>"):
        assert (thinking, text) == ("", reply)


@seeded
@given(st.sampled_from([xml, as_json]), words, st.integers(), st.floats(-1e9, 1e9), st.booleans(), st.lists(words))
def test_a_written_call_is_read_back(write, s, i, n, b, a):
    arguments = {"s": s, "i": i, "n": n, "b": b, "a": a, "o": {s: a}}
    assert parts_of(write(**arguments)) == [("", "", [call(**arguments)])]


@seeded
@given(values, values)
def test_no_schema_and_no_json_raises(schema, value):
    tools = [{"name": "f", "parameters": {"properties": {"x": schema}}}, {"name": "g", "parameters": schema}]
    reply = f"{xml(x=value)}{xml('g', x=value)}<tool_call>{json.dumps(value)}</tool_call>"
    assert [each["function"]["name"] for each in split_reply(reply, tools=tools)[2]] == ["f", "g"]


def work(pieces):
    """The lengths of the strings in the parser's variables, added up over every line that it runs."""
    total = 0

    def trace(frame, event, _):
        nonlocal total
        total += 1 + sum(len(value) for value in frame.f_locals.values() if isinstance(value, str))
        return trace if frame.f_code.co_filename == tool_calls.__file__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        parts_of(pieces)
    finally:
        sys.settrace(before)
    return total


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>"])
@pytest.mark.parametrize("piece", [" ", "<", "a", "<tool_call>", "</tool_call>", "<parameter=s>"])
def test_the_work_is_linear_in_the_pieces(start, piece):
    assert work([start, *[piece] * 200]) < 4.2 * work([start, *[piece] * 50])


@pytest.mark.parametrize("run", [" ", "<", "</parameter> ", "<parameter=s>", "</function>", "<function=f", "<think>"])
def test_a_megabyte_made_to_trip_the_patterns_is_read(run):
    """It would take hours if a pattern were quadratic."""
    reply = f"<tool_call><function=f></parameter>{run * (2**20 // len(run))}.</function></tool_call>"
    assert split_reply(reply, tools=TOOLS) == ("", reply, [], "stop")
