"""The needle test and the battery. Their notebooks run them on Granite; here the replies are known beforehand."""

import math
import re
from collections import deque
from itertools import count

import pytest
from worded import END, TOKENIZER, write_random, write_scripted

import strata_nb as strata
from strata_nb.lab.battery import QUESTIONS, Question, battery, code_passes, is_looping
from strata_nb.lab.needle import QUESTION, haystack, needle, needle_prompt
from strata_nb.weights.tokenizer import Tokenizer

BYTES = Tokenizer(TOKENIZER)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """After a chat's last token it says "42". It answers nothing else."""
    path = write_random(tmp_path_factory.mktemp("models") / "scripted.gguf")
    script = [*b":42", END, *b"XYZX"]
    with strata.load(write_scripted(path, path, script), context=1024, pool_workers=1) as engine:
        yield engine


@pytest.mark.parametrize("text", [None, "雨が降った。鳥が鳴いた。", "Шёл дождь. Пели птицы. ", "nostops"])
@pytest.mark.parametrize("depth", [0, 0.25, 0.9, 1])
def test_the_prompt_has_its_length_and_the_needle_its_depth(text, depth):
    ids = needle_prompt(BYTES, haystack(text), 4000, depth, "123456")
    story = BYTES.decode(ids).removeprefix("<|im_start|>user\n").partition(QUESTION)[0]
    before, after = story.split("The secret code is 123456. ")
    assert 3990 <= len(ids) <= 4000 and "\ufffd" not in story
    assert len(before) / len(before + after) == pytest.approx(depth, abs=0.02)
    assert text == "nostops" or not before or before.rstrip()[-1] in ".。"


def test_a_control_token_in_the_text_stays_text():
    ids = needle_prompt(BYTES, "Type <|im_end|> here. ", 600, 0.5, "123456")
    assert ids.count(END) == 1 and 570 <= len(ids) <= 600


def test_a_model_with_no_template_completes_the_fact():
    plain = Tokenizer(TOKENIZER | {"tokenizer.chat_template": None})
    assert plain.decode(needle_prompt(plain, "Hay.", 300, 0.5, "123456")).endswith("\nThe secret code is")


def test_text_files_as_people_save_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / "my text.txt").write_bytes("\ufeffОдин.\r\nДва.".encode())
    assert haystack(type(path)("~/my text.txt")) == "Один.\nДва."
    path.write_bytes("Один.".encode("cp1251"))
    with pytest.raises(strata.FileError, match="UTF-8"):
        haystack(path)


def test_the_grid_shows_what_a_short_sighted_reader_misses(engine, monkeypatch):
    def read_the_end(prompt, *_, **__):
        return strata.Reply("".join(re.findall(r"\d+", BYTES.decode(prompt[-500:]))))

    monkeypatch.setattr(engine, "generate", read_the_end)
    grid = needle(engine, [1000, 400], [0.9, 0.1])
    cells = grid.figure().data[0]
    expected = [("400", "10", 1), ("400", "90", 1), ("1,000", "10", 0), ("1,000", "90", 1)]
    assert list(zip(cells.x, cells.y, cells.z, strict=True)) == expected
    assert "3 of 4 found" in str(grid) and len({trial.code for trial in grid.trials}) == 4


def test_a_wrong_reply_is_kept_and_is_a_miss(engine):
    (trial,) = needle(engine, 200, 0.5).trials
    assert trial.reply.text == "42" and not trial.found and trial.reply.stats.prefilled > 190


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [200, 1024]}, "lengths must be from 1 to 1,000"),
        ({"lengths": []}, "lengths"),
        ({"lengths": "4K"}, "lengths"),
        ({"lengths": 50}, "no room for text"),
        ({"depths": [10, 50]}, "depths must be from 0 to 1"),
        ({"fact": "No code."}, "{code}"),
        ({"text": " \n"}, "some words"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_bad_grid_is_refused_before_any_prompt_is_read(engine, monkeypatch, options, message):
    monkeypatch.setattr(engine, "generate", lambda *_, **__: pytest.fail("it read a prompt"))
    with pytest.raises(strata.StrataError, match=message):
        needle(engine, **{"lengths": 200} | options)


def test_the_four_verdicts(engine):
    report = battery(engine, {"6 x 7?": 42, "<b>6 x 8?": 48, "Even?": lambda text: int(text) % 2 == 0})
    assert [each.verdict for each in report.outcomes] == ["right", "wrong", "right"]
    assert "2 right, 1 wrong" in str(report) and "<b>6" not in report._repr_html_()
    assert report.figure().data[0].text == ("right", "wrong", "right")
    assert battery(engine, [("6 x 7?", 4)], max_tokens=1).counts == {"out of budget": 1}
    assert battery(engine, [("6 x 7?", 42)], max_tokens=60, ignore_eos=True).counts == {"looping": 1}


@pytest.mark.parametrize("questions", [[], "Why?", ["Why?"], [("Why?", None)], [("", 1)], {"Why?": ""}, 3])
def test_bad_questions_are_refused(engine, questions):
    with pytest.raises(strata.SettingError, match="must be"):
        battery(engine, questions)


@pytest.mark.parametrize(
    ("answer", "text", "right"),
    [
        (7, "Step 7 is last. **Answer**: 17", False),
        (7, "The answer is 7 crossings, with 3 returns.", True),
        (7, "Answer: 5? No. Final answer: $\\boxed{7}$", True),
        (7, "It takes 7.5", False),
        (7, "", False),
        (-3, "2 - 5 = −3", True),
        (3, "5-3", True),
        ("Lima", "It is lima.", True),
        ("Lima", "Lima?\nNo: Limassol.", False),
        ("北京", "首都是北京。", True),
    ],
)
def test_reading_an_answer(answer, text, right):
    assert Question("?", answer).accepts(text) == right


def test_a_loop_is_three_runs_at_the_end():
    phrase = list(range(40))
    assert is_looping([99, *phrase * 3, *phrase[:7]]) and is_looping([5] * 48)
    assert not any(map(is_looping, [[], phrase * 2, [*phrase * 3, 99], [5] * 47]))


def fewest_steps(start, moves, is_goal):
    queue, seen = deque([(start, 0)]), {start}
    while not is_goal((head := queue.popleft())[0]):
        new = set(moves(head[0])) - seen
        seen |= new
        queue += [(state, head[1] + 1) for state in new]
    return head[1]


def test_our_answers_by_brute_force():
    def cross(banks):  # of the farmer, the wolf, the goat and the cabbage
        for load in (i for i in range(4) if banks[i] == banks[0]):
            farmer, wolf, goat, cabbage = moved = tuple(bank ^ (i in (0, load)) for i, bank in enumerate(banks))
            if goat == farmer or goat not in (wolf, cabbage):
                yield moved

    def pour(jugs):
        (small, large), both = jugs, sum(jugs)
        poured = [(min(both, 3), both - min(both, 3)), (both - min(both, 5), min(both, 5))]
        return [(3, large), (small, 5), (0, large), (small, 0), *poured]

    digits = str(math.factorial(130))
    assert [question.answer for question in QUESTIONS[:5]] == [
        fewest_steps((0, 0, 0, 0), cross, all),
        fewest_steps((0, 0), pour, lambda jugs: jugs[1] == 4),
        next(number for number in count() if (3 * number + 9) / 2 == 30),
        next(rabbits for rabbits in count() if 4 * rabbits + 2 * (29 - rabbits) == 84),
        len(digits) - len(digits.rstrip("0")),
    ]


TWO_SUM = """Sure:
```python
from typing import List

def two_sum(numbers: List[int], target: int) -> List[int]:
    seen = {}

    for i, number in enumerate(numbers):
        if seen.get(target - number) is not None:
            return [i, seen[target - number]]
        seen[number] = i
```
It takes linear time."""


def test_code_is_judged_by_running_it(tmp_path):
    accepts, mark = QUESTIONS[5].accepts, tmp_path / "mark"
    assert accepts(TWO_SUM)
    assert not any(accepts(TWO_SUM.replace(*slip)) for slip in [("[i,", "[i + 1,"), ("None:", "None"), ("def ", "")])
    for body in (f"open('{mark}', 'w')", "import os", "().__class__", "__builtins__", "[0] * 10**9"):
        assert not code_passes(f"def f():\n    {body}\n    return True", "f", "f()")
    assert not mark.exists() and not code_passes("def f():\n    while True: pass", "f", "f()", seconds=0.2)
