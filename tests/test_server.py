"""The server on loopback, through the official clients.

No small model calls tools or can be made to wait, so `script` replaces the engine's stream, after the real one has
checked the request. The other tests run the pocket model.
"""

import json
import math
import runpy
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import strata_nb as strata
from strata_nb.server import jobs
from strata_nb.server.access import Access
from strata_nb.server.protocol import ApiError

BENCHMARK = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks/server.py"))
CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
ASKED = [{"role": "user", "content": "Return the sum of two numbers."}]
SHORT = {"model": "any", "messages": ASKED, "max_tokens": 16}
GREEDY = SHORT | {"extra_body": {"temperature": 0}}
SCHEMA = {"type": "object", "properties": {"postcode": {"type": "string"}, "days": {"type": "integer"}}}
OPENAI_TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather.", "parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [{"name": "forecast", "description": "Weather.", "input_schema": SCHEMA}]
NAMED = {"type": "function", "function": {"name": "forecast"}}
ARGUMENTS = {"postcode": "75001", "days": 3}
XML = (
    "<tool_call>\n<function=forecast>\n<parameter=postcode>\n75001\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "</function>\n</tool_call>"
)
JSON = f"<tool_call>\n{json.dumps({'name': 'forecast', 'arguments': ARGUMENTS})}\n</tool_call>"
THOUGHT = "Look it up.\n</think>\n\n"
# With the habits of Qwen's: arguments must be a mapping, a system message must be the first, and "high" is no effort.
TEMPLATE = """\
{% if reasoning_effort == 'high' %}{{ raise_exception('Unexpected reasoning effort') }}{% endif %}
{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('System message must be first') }}{% endif %}
<|im_start|>{{ m.role }} {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant {{ reasoning_effort }}<think>
{% if enable_thinking is false %}</think>{% endif %}"""
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of /v1/completions


@pytest.fixture(scope="module")
def engine():
    with strata.load("pocket", device="cpu", pool_workers=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with strata.serve(engine, port=0, max_queue=2) as server:
        yield server


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def expected(engine):
    return engine.chat(ASKED, 16, temperature=0)


class Scripted:
    """A stream of `steps`: text, which comes three characters at a time, an event to wait for, or an error."""

    def __init__(self, prompt, options, steps, finish_reason, stop_string):
        self.prompt, self.options, self.steps = prompt, options, steps
        self.reply = strata.Reply(finish_reason=finish_reason)
        self.reply.stop_string, self.started, self.closed = stop_string, False, threading.Event()

    def __iter__(self):
        self.started = True
        for step in self.steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, threading.Event):
                until(lambda step=step: step.is_set() or self.closed.is_set())
                continue
            for at in range(0, len(step), 3):
                time.sleep(0.0005)
                self.reply.tokens.append(0)
                yield step[at : at + 3]

    def close(self):
        self.closed.set()


@pytest.fixture
def script(engine, server, monkeypatch):
    """Set what the model says next. Returns the list of the streams that are then made."""
    real = engine.stream
    monkeypatch.setattr(engine.tokenizer, "template", TEMPLATE)
    monkeypatch.setattr(jobs, "PAUSE", 0)  # so that the pieces arrive apart

    def say(*steps, finish_reason="stop", stop_string=None):
        def stream(ids, **options):
            real(ids, **options)
            made.append(Scripted(engine.tokenizer.decode(ids), options, steps, finish_reason, stop_string))
            return made[-1]

        made = []
        monkeypatch.setattr(engine, "stream", stream)
        return made

    yield say
    until(lambda: load(server) == (0, 0))


@pytest.fixture
def observe(engine):
    yield engine.observers.append
    engine.observers.clear()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def metric(server, name, *labels):
    return BENCHMARK["scrape"](server.url).get((f"strata_{name}", *labels), 0)


def load(server):
    metrics = BENCHMARK["scrape"](server.url)
    return metrics["strata_requests_running",], metrics["strata_requests_waiting",]


def begin(server, path, body=None, method=None, **headers):
    """A connection on which the request has been sent."""
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
    return closing(connection)


def fetch(*request, **headers):
    with begin(*request, **headers) as connection, connection.getresponse() as response:
        return response.status, json.load(response)


def openai_reply(client, streamed, **request):
    if not streamed:
        return client.chat.completions.create(**request)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        type(chunk).model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def anthropic_reply(client, streamed, **request):
    if not streamed:
        return client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@both_ways
def test_openai_chat_is_the_engines(gpt, engine, expected, streamed):
    reply, prompt = openai_reply(gpt, streamed, **GREEDY), len(engine.tokenizer.chat(ASKED))
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 16, prompt + 16)
    assert 0 < usage.prompt_tokens_details.cached_tokens < prompt
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())


@both_ways
def test_anthropic_message_is_the_engines(claude, engine, expected, streamed):
    reply = anthropic_reply(claude, streamed, **GREEDY)
    assert ([block.text for block in reply.content], reply.stop_reason) == ([expected.text], "max_tokens")
    counted = claude.messages.count_tokens(model="any", messages=ASKED).input_tokens
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (counted, 16)
    assert counted == len(engine.tokenizer.chat(ASKED))
    anthropic.types.Message.model_validate(reply.to_dict())


def test_a_completion_takes_text_or_ids_and_the_sampling(gpt, engine):
    options, extras = {"temperature": 1.5, "seed": 5, "frequency_penalty": 0.5}, {"top_k": 50, "min_p": 0.01}
    text, ids = engine.generate("def main(", 16, **options, **extras).text, engine.tokenizer.encode("def main(")
    for prompt in ("def main(", ["def main("], ids, [ids]):
        reply = gpt.completions.create(model="any", prompt=prompt, **options, extra_body=extras)
        assert (reply.choices[0].text, reply.usage.prompt_tokens) == (text, len(ids))
    chunks = list(gpt.completions.create(model="any", prompt=ids, **options, extra_body=extras, stream=True))
    assert (
        "".join(chunk.choices[0].text for chunk in chunks) == text and chunks[-1].choices[0].finish_reason == "length"
    )


@both_ways
def test_a_stop_string_ends_an_openai_reply(gpt, expected, streamed):
    (choice,) = openai_reply(gpt, streamed, **GREEDY, stop="):").choices
    assert (choice.message.content, choice.finish_reason) == (expected.text[: expected.text.index("):")], "stop")


def test_anthropic_names_the_engines_stop_string(claude):
    reply = claude.messages.create(**GREEDY, stop_sequences=["never", "):"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "):")


@both_ways
@pytest.mark.parametrize(("met", "reason"), [(None, "end_turn"), ("END", "stop_sequence")])
def test_anthropic_says_why_it_stopped(claude, script, streamed, met, reason):
    made = script("Done 🪨\u2028", stop_string=met)
    reply = anthropic_reply(claude, streamed, **SHORT, stop_sequences=["END"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Done 🪨\u2028", reason, met)
    assert made[0].options == {"max_tokens": 16, "stop": ["END"]} and made[0].prompt.endswith("</think>")


@both_ways
def test_openai_calls_tools_and_takes_their_results(gpt, script, streamed):
    script(f"{THOUGHT}One moment.\n\n{XML}\n{JSON}")
    (choice,) = openai_reply(gpt, streamed, **SHORT, tools=OPENAI_TOOLS).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("Look it up.", "One moment.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("forecast", ARGUMENTS)
    ] * 2
    assert choice.finish_reason == "tool_calls" and calls[0].id != calls[1].id

    made = script("Good.</think>It is dry.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Dry."} for call in calls]
    systems = [{"role": "system", "content": "A."}, {"role": "developer", "content": [{"type": "text", "text": "B."}]}]
    history = [*systems, *ASKED, message.model_dump(), *results]
    reply = openai_reply(gpt, streamed, model="any", messages=history, tools=OPENAI_TOOLS, reasoning_effort="minimal")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("It is dry.", "stop")
    for part in (json.dumps(OPENAI_TOOLS), "system A.\n\nB.", f"up.</think>One moment.{XML}{XML}", "tool Dry.", "low<"):
        assert part in made[0].prompt


@both_ways
def test_anthropic_calls_tools_and_takes_their_results(claude, script, streamed):
    script(f"{THOUGHT}One moment.\n\n{XML}\n{JSON}")
    request = SHORT | {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    reply = anthropic_reply(claude, streamed, **request)
    thinking, text, *uses = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Look it up.", "One moment.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [("forecast", ARGUMENTS)] * 2 and uses[0].id != uses[1].id

    made = script("Good.</think>It is dry.")
    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": [{"type": "text", "text": "Dry."}]},
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": "Busy.", "is_error": True},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]
    history = [*ASKED, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    request |= {"messages": history, "thinking": {"type": "adaptive", "display": "omitted"}}
    reply = anthropic_reply(claude, streamed, **request, system=[{"type": "text", "text": "Be brief."}])
    assert (reply.content[0].thinking, reply.content[1].text, reply.stop_reason) == ("", "It is dry.", "end_turn")
    parts = [json.dumps(OPENAI_TOOLS), "system Be brief.", f"up.</think>One moment.{XML}{XML}", "tool Dry."]
    places = [made[0].prompt.index(part) for part in [*parts, "tool Error: Busy.", "user So?"]]
    assert places == sorted(places)

    request["messages"] += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Thanks."}]
    anthropic_reply(claude, streamed, **request)
    assert "<think>Good.</think>It is dry." in made[1].prompt


@both_ways
@pytest.mark.parametrize(
    ("said", "reason", "choice"),
    [(XML[:-4], "length", "auto"), ("<tool_call>{oops}</tool_call>", "stop", "auto"), (XML, "stop", "none")],
    ids=["cut off", "malformed", "not allowed"],
)
def test_what_is_no_call_stays_text(gpt, claude, script, streamed, said, reason, choice):
    script(said, finish_reason=reason)
    (first,) = openai_reply(
        gpt, streamed, **SHORT, tools=OPENAI_TOOLS, tool_choice=choice, reasoning_effort="none"
    ).choices
    assert (first.message.content, first.message.tool_calls, first.finish_reason) == (said, None, reason)
    second = anthropic_reply(claude, streamed, **SHORT, tools=ANTHROPIC_TOOLS, tool_choice={"type": choice})
    assert [block.text for block in second.content] == [said]


@both_ways
@pytest.mark.parametrize("named", [False, True], ids=["any", "named"])
def test_a_required_call_is_begun_for_the_model(gpt, claude, script, streamed, named):
    opening = "<tool_call>\n" + "<function=forecast>\n" * named
    made, other = script(XML.removeprefix(opening)), {"name": "other"}
    tools, choice = [*OPENAI_TOOLS, {"type": "function", "function": other}], NAMED if named else "required"
    (first,) = openai_reply(gpt, streamed, **SHORT, tools=tools, tool_choice=choice).choices
    (call,) = first.message.tool_calls
    assert (json.loads(call.function.arguments), first.finish_reason) == (ARGUMENTS, "tool_calls")
    assert not first.message.content
    tools = [*ANTHROPIC_TOOLS, other | {"input_schema": {}}]
    choice = {"type": "tool", "name": "forecast"} if named else {"type": "any"}
    second = anthropic_reply(claude, streamed, **SHORT, tools=tools, tool_choice=choice)
    assert ([block.input for block in second.content], second.stop_reason) == ([ARGUMENTS], "tool_use")
    assert [each.prompt.rpartition("</think>")[2] for each in made] == [opening] * 2
    counted = claude.messages.count_tokens(model="any", messages=ASKED, tools=tools, tool_choice=choice)
    assert counted.input_tokens == second.usage.input_tokens


def test_a_required_call_closes_a_thought_that_the_template_always_opens(gpt, engine, script, monkeypatch):
    made = script(JSON.partition('"arguments":')[2])
    monkeypatch.setattr(engine.tokenizer, "template", "{{ tools }}<|im_start|>assistant\n<think>\n")
    (choice,) = gpt.chat.completions.create(**SHORT, tools=OPENAI_TOOLS, tool_choice="required").choices
    assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS
    assert made[0].prompt.endswith('</think>\n\n<tool_call>\n{"name": "forecast", "arguments":')


@pytest.mark.parametrize(
    ("change", "is_call"),
    [
        ({"required": ["days"], "additionalProperties": False}, True),
        ({"required": ["hours"]}, False),
        ({"$defs": {"few": {"maximum": 2}}, "properties": {"days": {"$ref": "#/$defs/few"}}}, False),
        ({"$ref": "#/$defs/missing"}, False),
    ],
)
def test_a_call_of_a_strict_tool_fits_its_schema_or_stays_text(gpt, claude, script, change, is_call):
    made = script(XML)
    function = {"name": "forecast", "parameters": SCHEMA | change, "strict": True}
    tools = [{"type": "function", "function": function}]
    message = gpt.chat.completions.create(**SHORT, tools=tools, reasoning_effort="none").choices[0].message
    assert (bool(message.tool_calls), message.content) == (is_call, None if is_call else XML)
    tools = [{"name": "forecast", "input_schema": SCHEMA | change, "strict": True}]
    assert claude.messages.create(**SHORT, tools=tools).stop_reason == ("tool_use" if is_call else "end_turn")
    assert not any("strict" in each.prompt for each in made)


def test_a_strict_schema_must_be_one_and_is_never_fetched(server, claude, script):
    script(XML)
    with pytest.raises(anthropic.BadRequestError, match="forecast has no valid JSON schema"):
        claude.messages.create(**SHORT, tools=[{"name": "forecast", "input_schema": {"type": 7}, "strict": True}])
    schema = {"$ref": f"{server.url}/health"}  # as a schema, its answer would allow anything
    reply = claude.messages.create(**SHORT, tools=[{"name": "forecast", "input_schema": schema, "strict": True}])
    assert reply.stop_reason == "end_turn"


def test_a_request_like_claude_codes_suits_a_template_like_qwens(server, script):
    made, late = script(THOUGHT, "Done."), {"role": "system", "content": [{"type": "text", "text": "It is Monday."}]}
    for label in ("cc_version=2.1.358.9d7;", "cc_version=2.1.358.c41;"):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {label}", "Be brief.")]
        request = SHORT | {"system": system, "messages": [*ASKED, late], "output_config": {"effort": "high"}}
        status, reply = fetch(server, f"{MESSAGES}?beta=true", request | {"thinking": {"type": "adaptive"}})
        assert (status, reply["content"][-1]["text"]) == (200, "Done.")
    assert made[0].prompt == made[1].prompt
    assert all(part in made[0].prompt for part in ("system Be brief.", "user It is Monday.", "assistant xhigh<think>"))


def test_engine_chat_gives_the_same_calls(engine, monkeypatch):
    said = iter([f"{THOUGHT}One moment.\n\n{XML}"])
    monkeypatch.setattr(engine.tokenizer, "template", TEMPLATE)
    monkeypatch.setattr(engine.tokenizer, "stream", lambda: lambda token: next(said, "END"))
    reply = engine.chat(ASKED, tools=OPENAI_TOOLS, stop="END", ignore_eos=True)
    assert (reply.thinking, reply.text, reply.finish_reason) == ("Look it up.", "One moment.", "tool_calls")
    history = [*ASKED, {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}]
    assert XML in engine.tokenizer.decode(engine.tokenizer.chat(history))


def test_a_reply_ends_at_its_first_call_if_asked(gpt, script):
    made = script(THOUGHT + XML + JSON, threading.Event(), finish_reason="length")
    (choice,) = gpt.chat.completions.create(**SHORT, tools=OPENAI_TOOLS, parallel_tool_calls=False).choices
    assert (len(choice.message.tool_calls), choice.message.content, choice.finish_reason) == (1, None, "tool_calls")
    until(made[0].closed.is_set)


def test_thinking_arrives_before_the_reply_ends_and_silence_is_filled(server, script, monkeypatch):
    monkeypatch.setattr(jobs, "PING", 0.02)
    script("Hm.", go_on := threading.Event(), "</think>Yes.")
    with begin(server, CHAT, SHORT | {"stream": True}) as connection, connection.getresponse() as response:
        assert response.getheader("content-type").startswith("text/event-stream")
        assert any(b'"reasoning_content": "Hm."' in line for line in response) and b": ping\n" in response
        go_on.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_cancelled_stream_stops_the_engine(server, engine, gpt, claude, expected, api, monkeypatch):
    monkeypatch.setattr(engine.tokenizer, "stop_ids", frozenset())
    before = metric(server, "requests_total", "left"), metric(server, "generated_tokens_total")
    create = gpt.chat.completions.create if api == "openai" else claude.messages.create
    with create(**GREEDY | {"max_tokens": 4000}, stream=True) as stream:
        assert any("def" in event.to_json() for event in stream)
    until(lambda: metric(server, "requests_total", "left") == before[0] + 1)
    assert metric(server, "generated_tokens_total") - before[1] < 4000
    assert gpt.chat.completions.create(**GREEDY).choices[0].message.content == expected.text


def test_leaving_ends_a_real_prefill(server, observe):
    chunks, left = [], threading.Event()
    observe(lambda report: (chunks.append(report.rows), left.wait(60)))
    with begin(server, TEXT, {"prompt": [7, 8, 9] * 1300}):
        until(lambda: chunks)
    time.sleep(0.1)
    left.set()
    until(lambda: load(server) == (0, 0))
    assert sum(chunks) < 3900


@both_ways
@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_client_that_leaves_frees_its_place_before_any_text(server, script, streamed, path):
    made = script(threading.Event())
    with begin(server, path, SHORT | {"stream": streamed}):
        until(lambda: load(server) == (1, 0))
        with begin(server, path, SHORT | {"stream": streamed}):
            until(lambda: load(server) == (1, 1))
        until(lambda: load(server) == (1, 0))
    until(lambda: load(server) == (0, 0) and all(stream.closed.is_set() for stream in made))
    assert [stream.started for stream in made] == [True, False]


def test_the_queue_keeps_order_and_refuses_when_full(server, gpt, claude, script):
    gates, replies = [threading.Event() for _ in range(3)], []
    with ThreadPoolExecutor() as clients:
        for place, gate in enumerate(gates):
            script(gate, str(place))
            replies.append(clients.submit(claude.messages.create, **SHORT))
            until(lambda place=place: load(server) == (1, place))
        with pytest.raises(openai.RateLimitError, match="queue is full") as full:
            gpt.chat.completions.create(**SHORT, stream=True)
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            claude.messages.create(**SHORT)
        assert full.value.response.headers["retry-after"] and fetch(server, "/health") == (200, {"status": "ok"})
        for place, gate in enumerate(gates):
            gate.set()
            assert replies[place].result().content[0].text == str(place)


def test_as_many_run_at_once_as_the_batch(server, engine, script, monkeypatch):
    monkeypatch.setattr(engine, "settings", replace(engine.settings, batch=2))
    script(threading.Event())
    with begin(server, CHAT, SHORT), begin(server, CHAT, SHORT), begin(server, CHAT, SHORT):
        until(lambda: load(server) == (2, 1))


def test_a_slow_tokenizer_holds_up_nobody_else(server, engine, monkeypatch):
    inside, go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(engine.tokenizer, "encode", lambda text: (inside.set(), go_on.wait(), [1])[-1])
    with begin(server, TEXT, {"prompt": "a", "max_tokens": 1}) as connection:
        try:
            assert inside.wait(60) and fetch(server, "/health")[0] == 200
        finally:
            go_on.set()
        assert connection.getresponse().status == 200


@both_ways
@pytest.mark.parametrize(
    ("error", "said"),
    [(strata.DeviceError("The GPU timed out."), "timed out"), (KeyError("private"), "KeyError. Its log")],
)
def test_a_failure_in_the_reply_reaches_the_client(gpt, claude, script, streamed, error, said):
    script("So far", error)
    with pytest.raises(openai.APIError, match=said):
        openai_reply(gpt, streamed, **SHORT)
    with pytest.raises(anthropic.APIStatusError, match=said) as raised:
        anthropic_reply(claude, streamed, **SHORT)
    assert raised.value.type == "api_error" and "private" not in str(raised.value)


def test_the_clients_raise_their_own_errors(gpt, claude):
    long = SHORT | {"messages": [{"role": "user", "content": "1 " * 5000}]}
    with pytest.raises(openai.BadRequestError) as error:
        gpt.chat.completions.create(**long, stream=True)
    assert error.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**long)
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        gpt.embeddings.create(model="any", input="a")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.batches.list()


def says(role, content, **more):
    return {"messages": [{"role": role, "content": content, **more}]}


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        (CHAT, {"n": 2}, "n is supported only as 1"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"logit_bias": {"1": 5}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"temprature": 1}, "temprature: this parameter is not supported"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": 7}, "top_p"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"stop": [""]}, "stop"),
        (CHAT, {"stop": ["a"] * 33}, "stop"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages.0"),
        (CHAT, {"tool_choice": "required"}, "tool_choice requires a tool"),
        (CHAT, {"tool_choice": NAMED}, "tool_choice requires forecast"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (CHAT, {"tools": OPENAI_TOOLS}, "no place for tools"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        (CHAT, says("user", [{"type": "image_url", "image_url": {"url": "data:,"}}]), "image_url"),
        (CHAT, says("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "arguments"),
        (TEXT, {"prompt": ["a", "b"]}, "a request for each"),
        (TEXT, {"prompt": [10**30]}, "outside the vocabulary"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": "a", "echo": True}, "echo"),
        (TEXT, {"prompt": "a", "logprobs": 0}, "logprobs"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice requires a tool"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "has a name"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        (MESSAGES, says("assistant", "The answer is"), "Continuing"),
        (MESSAGES, says("user", [{"type": "image", "source": {}}]), "image"),
        (MESSAGES, says("user", [{"type": "thinking", "thinking": "Hm."}]), "the assistant's"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, path, change, named):
    status, body = fetch(server, path, ({} if path == TEXT else SHORT) | change)
    assert status == 400 and named in body["error"]["message"] and body["error"]["type"] == "invalid_request_error"
    assert body.get("type") == ("error" if path == MESSAGES else None)


@pytest.mark.parametrize("path", [CHAT, TEXT, MESSAGES, f"{MESSAGES}/count_tokens"])
def test_a_broken_or_oversized_body_is_refused(server, path):
    broken = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 10**5, b'{"top_p": NaN}', b'{"prompt": "\\ud800"}']
    large = [b" " * 2**21, iter([b" " * 2**16] * 32)]  # with its length given, and in chunks
    replies = [fetch(server, path, body) for body in broken + large]
    assert [status for status, _ in replies] == [400] * len(broken) + [413] * 2
    assert all(body["error"]["message"] and ("type" in body) == (MESSAGES in path) for _, body in replies)
    assert fetch(server, path)[0] == 405


def test_defaults_and_labels_pass(gpt, claude, expected):
    neutral = {"n": 1, "logprobs": False, "logit_bias": {}, "response_format": {"type": "text"}, "store": False}
    neutral |= {"stop": None, "tools": [], "tool_choice": "auto", "presence_penalty": 0, "seed": -1, "user": "me"}
    assert gpt.chat.completions.create(**GREEDY, **neutral).choices[0].message.content == expected.text
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    reply = claude.beta.messages.create(**GREEDY, metadata={"user_id": "me"}, context_management=edits, system="")
    assert reply.content[0].text == expected.text


def test_both_clients_list_the_model(gpt, claude):
    assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()] == ["pocket"]
    assert gpt.models.retrieve("org/any").id == claude.models.retrieve("any").display_name == "pocket"


def test_metrics_have_the_values_in_force(server, engine, gpt):
    try:
        engine.tune(expert_cache=40, spec=3)
        assert (metric(server, "expert_cache"), metric(server, "spec"), metric(server, "batch")) == (40, 3, 1)
        before = metric(server, "generated_tokens_total"), metric(server, "prompt_tokens_total")
        usage = gpt.chat.completions.create(**GREEDY).usage
        assert metric(server, "generated_tokens_total") - before[0] == 16
        assert metric(server, "prompt_tokens_total") - before[1] == usage.prompt_tokens
        assert engine.settings.pcie_frac == "auto" and metric(server, "pcie_frac") == 0.5
        assert 0 < metric(server, "hit_rate") < 1 and metric(server, "decode_tps") > 0
        engine.tune(pcie_frac=0.25, expert_cache="auto")
        assert metric(server, "pcie_frac") == 0.25 and math.isnan(metric(server, "expert_cache"))
    finally:
        engine.tune(expert_cache="auto", spec="auto", pcie_frac="auto")


def test_live_traffic_can_be_watched_and_tuned(server, engine, gpt, observe):
    request = {"model": "any", "prompt": "def", "max_tokens": 60, "temperature": 0, "extra_body": {"ignore_eos": True}}
    text, seen = gpt.completions.create(**request).choices[0].text, []
    tuned = threading.Event()
    observe(lambda report: (seen.append(report.counts[0]), len(seen) < 4 or tuned.wait(60)))
    try:
        with gpt.completions.create(**request, stream=True) as stream:
            first = next(stream)
            engine.tune(expert_cache=100)
            tuned.set()
            assert "".join(chunk.choices[0].text for chunk in [first, *stream]) == text
        assert seen[0] == 0 < seen[-1] and metric(server, "expert_cache") == 100
    finally:
        engine.tune(expert_cache="auto")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200), ({"Host": "[::1]:1"}, 200), ({"Host": "example.test"}, 403),
        ({"Host": "localhost.example.test"}, 403), ({"Host": "127.0.0.1.example.test"}, 403), ({"Host": ""}, 403),
        ({"Origin": "http://example.test"}, 403), ({"Origin": "null"}, 403), ({"Origin": "http://localhost:3000"}, 403),
    ],
)  # fmt: skip
def test_host_and_origin_are_checked(server, headers, status):
    assert server.url.startswith("http://127.0.0.1:")
    assert (
        fetch(server, "/health", **headers)[0]
        == fetch(server, TEXT, {"prompt": "a", "max_tokens": 1}, **headers)[0]
        == status
    )


def test_a_key_and_the_allowed_names(engine, gpt, claude, monkeypatch):
    monkeypatch.setenv("STRATA_NB_API_KEY", "sesame")
    page = {"Origin": "http://localhost:3000"}
    with strata.serve(engine, port=0, allow_hosts="Box.test", allow_origins=["http://localhost:3000/"]) as server:
        for module, client, url in ((openai, gpt, f"{server.url}/v1"), (anthropic, claude, server.url)):
            assert client.with_options(base_url=url, api_key="sesame").models.list().data
            with pytest.raises(module.AuthenticationError, match="key is missing or wrong"):
                client.with_options(base_url=url, api_key="sesam").models.list()
        assert fetch(server, "/metrics")[0] == fetch(server, TEXT, {"prompt": "a"}, Authorization="Bearer é")[0] == 401
        assert fetch(server, "/health", Host="box.test:80", **page)[0] == 200
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        with begin(server, CHAT, method="OPTIONS", **page, **asks) as connection:
            response = connection.getresponse()
            assert (response.status, response.getheader("access-control-allow-origin")) == (200, page["Origin"])


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "box.test"])
def test_any_other_address_needs_a_key(engine, monkeypatch, host):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    monkeypatch.setenv("STRATA_NB_API_KEY", "")
    for key in (None, ""):
        with pytest.raises(strata.SettingError, match="API key"):
            strata.serve(engine, host=host, api_key=key)
    access = Access(host, "sesame")
    access.check({"host": "192.0.2.7:8080", "x-api-key": "sesame"})
    with pytest.raises(ApiError, match="name"):
        access.check({"host": "example.test", "x-api-key": "sesame"})


def test_mistakes_in_starting_are_named(engine, server, monkeypatch):
    taken = int(server.url.rpartition(":")[2])
    mistakes = {"Cannot listen": {"port": taken}, "port must": {"port": 10**6}, "mean port": {"prot": 1}}
    for message, options in (mistakes | {"origin must": {"allow_origins": "*"}}).items():
        with pytest.raises(strata.SettingError, match=message):
            strata.serve(engine, **options)
    with pytest.raises(strata.SettingError, match="takes an engine"):
        strata.serve("pocket")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(strata.StrataError, match=r"needs uvicorn.*strata_nb\[serve\]"):
        strata.serve(engine, port=0)


def test_closing_fails_open_requests_and_gives_the_port_back(engine, script):
    made, server = script(threading.Event()), strata.serve(engine, port=0)
    with server, begin(server, MESSAGES, SHORT | {"stream": True}) as running:
        until(lambda: load(server) == (1, 0))
        with begin(server, CHAT, SHORT) as waiting:
            until(lambda: load(server) == (1, 1))
            server.close()
            assert waiting.getresponse().status == 503 and b"event: error" in running.getresponse().read()
    assert made[0].closed.is_set() and not made[1].started
    strata.serve(engine, port=server.url.rpartition(":")[2]).close()


def test_a_model_with_no_tokenizer_and_then_no_engine():
    engine = strata.load(Path(__file__).parent / "fixtures/qwen3moe.gguf", device="cpu", pool_workers=1)
    with strata.serve(engine, port=0) as server:
        with engine:
            assert fetch(server, TEXT, {"prompt": [1, 2], "max_tokens": 3})[1]["usage"]["completion_tokens"] == 3
            assert "no tokenizer" in fetch(server, CHAT, SHORT)[1]["error"]["message"]
        assert fetch(server, "/health")[0] == fetch(server, TEXT, {"prompt": [1]})[0] == 503


def test_a_crowd_leaves_no_error_and_nothing_behind(engine, tmp_path):
    result = BENCHMARK["crowd"](engine, tmp_path / "crowd.json", requests=96, prompt=16, tokens=6, leaving=0.25)
    summary = json.loads((tmp_path / "crowd.json").read_text())["summary"]
    assert not result["errors"] and summary["same_text"] and not summary["places_held"]
    assert summary["outcomes"].keys() == {"done", "left"} and summary["outcomes"]["done"] >= 96 - summary["cut_off"]
    assert summary["rss_bytes_growth"] < 32 << 20


def test_one_stream_is_measured_on_ids_alone(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(engine.tokenizer, "template", None)
    result = BENCHMARK["one_stream"](engine, tmp_path / "stream.json", prompt=8, tokens=8, pairs=1)
    assert result["summary"]["same_text"] and [run["served"] for run in result["runs"]] == [False, True]
    assert {order["path"] for order in BENCHMARK["mixed_requests"](engine, 20, 8, 8, 0.2, 0)} == {TEXT}
