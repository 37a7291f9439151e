"""The search for a split, against trying every one, and what it refuses."""

from itertools import combinations, pairwise, permutations

import numpy as np
import pytest

from strata_nb import BudgetError, SettingError, predict
from strata_nb.costs import cuts as search
from strata_nb.costs.cuts import Load, best_split, checked_cuts, offer
from strata_nb.costs.machines import Card
from strata_nb.costs.parts import constants_of, mean_window

GIB = 2**30
FLASH_NEXT = Load([70_000_000] * 48, [1_746_133] * 48, 1_300_000_000, 500_000_000, 512, 10)


def like(count, gib, name="Tesla V100-SXM2-32GB"):
    return [offer(name, gib * GIB, 13)] * count


def in_turn(offers, load, cuts):
    """The seconds of a token, or infinity if a stage does not fit."""
    tables = [search._table(constants_of("strata_nb")[0], card, load, 20).seconds for card in offers]
    return sum(table[span] for table, span in zip(tables, pairwise([0, *cuts, len(load.dense)]), strict=True))


def every_split(offers, load, counts):
    for count in counts:
        for order in permutations(offers, count):
            for cuts in combinations(range(1, len(load.dense)), count - 1):
                yield in_turn(order, load, cuts)


@pytest.mark.parametrize("seed", range(4))
def test_no_split_is_faster_in_turn_than_the_one_that_picks_the_cards(seed, monkeypatch):
    monkeypatch.setattr(search, "_best_pipelined", lambda tables, in_turn: in_turn)
    rng = np.random.default_rng(seed)
    dense, experts = rng.integers(GIB // 4, GIB, 5).tolist(), rng.integers(10**7, 2 * 10**7, 5).tolist()
    load = Load(dense, experts, GIB, GIB // 8, 512, 10)
    names = ["RTX 5090", "RTX 3060", "RTX 4090"]
    offers = [offer(name, int(rng.uniform(2, 9) * GIB), rng.choice([3, 13, 52])) for name in names]
    found, with_all = best_split(offers, load, 20), best_split(offers, load, 20, use_all=True)
    least = [min(every_split(offers, load, [count]), default=np.inf) for count in (1, 2, 3)]
    assert (found.seconds, with_all.seconds) == pytest.approx((min(least), least[-1]))
    for split in (found, with_all):
        assert in_turn([offers[index] for index in split.order], load, split.cuts) == pytest.approx(split.seconds)


@pytest.mark.parametrize("names", [("RTX 5070", "RTX 3090"), ("RTX 5090", "RTX 3060"), ("V100", "V100")])
def test_no_cut_is_faster_on_the_timeline_of_three_parts(names):
    offers = [offer(names[0], 11 * GIB, 26), offer(names[1], 15 * GIB, 13)]
    tables = [search._table(constants_of("strata_nb")[0], card, FLASH_NEXT, 20) for card in offers]

    def mean_seconds(order, cuts):
        first, last = search._picked([table.window for table in tables], order, cuts)
        verdicts, handed_on = [first + last], [first, 2 * first]  # the third part starts once the first has held
        handed_on.append(max(handed_on[1], verdicts[0]) + first)
        for ready in handed_on[1:]:
            verdicts.append(max(ready, verdicts[-1]) + last)
        ends = [*np.maximum(verdicts[:2], handed_on[1:]), verdicts[2]]
        holds = mean_window(4, 0.75).holds
        return tables[order[-1]].drafting + np.dot(ends, [1 - holds, holds * (1 - holds), holds**2])

    order, cuts, seconds = best_split(offers, FLASH_NEXT, 20, use_all=True)
    least = min(mean_seconds(each, [cut]) for each in permutations(range(2)) for cut in range(1, 48))
    assert mean_seconds(order, cuts) == pytest.approx(least)
    assert seconds == pytest.approx(in_turn([offers[index] for index in order], FLASH_NEXT, cuts))


@pytest.mark.parametrize(
    ("cards", "pack"), [(["RTX 5080", "RTX 3090"], "IQ3_XXS"), (["RTX 5070", "RTX 5080"], "UD-IQ4_XS")]
)
def test_auto_is_near_the_best_pipelined_cut_of_the_whole_model(cards, pack):
    def speed(order, cut):
        return predict(order, pack, layer_split=cut, pipeline_windows=2).decode_tps

    assert speed(cards, "auto") > 0.95 * max(
        speed(order, cut) for order in (cards, cards[::-1]) for cut in range(16, 33, 2)
    )


def test_a_card_is_added_only_if_it_pays():
    assert best_split(like(2, 12), FLASH_NEXT, 20).order == (0, 1)
    assert best_split(like(2, 80), FLASH_NEXT, 20)[:2] == ((0,), ())
    slow_and_fast = [*like(1, 8, "RTX 3060"), *like(1, 60, "H100")]
    assert best_split(slow_and_fast, FLASH_NEXT, 20).order == (1,)
    assert sorted(best_split(slow_and_fast, FLASH_NEXT, 20, use_all=True).order) == [0, 1]


def test_stages_that_miss_nothing_take_equal_times_over_a_prompt():
    assert best_split(like(4, 80), FLASH_NEXT, 20, use_all=True)[:2] == ((0, 1, 2, 3), (12, 24, 36))
    assert best_split(like(2, 80), FLASH_NEXT, 20, use_all=True).cuts == (24,)
    half_as_fast = [Card(80, 1000, 2, 100, 26), Card(80, 500, 1, 100, 26)]
    assert best_split(half_as_fast, FLASH_NEXT, 20, use_all=True)[:2] in [((0, 1), (32,)), ((1, 0), (16,))]


def test_eight_unequal_cards_each_hold_their_fixed_bytes():
    load = Load([GIB // 8] * 200, [10**6] * 200, 2 * GIB, GIB // 2, 128, 8)
    offers = [Card(2.5 + index % 5, 300 + 90 * index, 2.48, 100, 3 + index) for index in range(8)]
    order, cuts, _ = best_split(offers, load, 20, use_all=True)
    assert sorted(order) == list(range(8))
    for card, (start, stop) in zip(order, pairwise([0, *cuts, 200]), strict=True):
        assert (
            start < stop
            and sum(load.dense[start:stop]) + load.every + load.last * (stop == 200) <= offers[card].vram_gib * GIB
        )


@pytest.mark.parametrize(
    ("offers", "arguments", "error", "message"),
    [
        (like(2, 2), {}, BudgetError, r"2.00 GiB, 2.00 GiB.*3.13 GiB in all"),
        ([*like(1, 32), *like(1, 0)], {"use_all": True}, BudgetError, "too little for any split"),
        ([], {}, SettingError, "not 0"),
        ([offer("RTX 3060", 12 * GIB, 0)], {}, SettingError, "above 0"),
    ],
)
def test_what_cannot_be_is_named(offers, arguments, error, message):
    with pytest.raises(error, match=message):
        best_split(offers, FLASH_NEXT, 20, **arguments)


def test_a_stage_that_cannot_hold_its_fixed_bytes_takes_for_ever():
    assert in_turn(like(2, 4), FLASH_NEXT, [2]) == np.inf > in_turn(like(2, 4), FLASH_NEXT, [24])


@pytest.mark.parametrize(
    ("cuts", "stages", "message"),
    [
        ([30, 20], 3, "must rise"),
        ([48], 2, "at most 47"),
        ([0], 2, "from 1"),
        ([], 2, "1, not 0"),
    ],
)
def test_wrong_cuts_are_named(cuts, stages, message):
    with pytest.raises(SettingError, match=message):
        checked_cuts(cuts, stages, 48)
