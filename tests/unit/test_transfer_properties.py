"""Over random graphs of objects, blocks give what single entries give, and both give what one process would."""

import collections
import random

import pytest
from random_graphs import change, describe, pair, pick, start

from nbddp._rank.jobs import digests
from nbddp._transfer.bulk import block, cache
from nbddp._transfer.table import delta, kinds
from nbddp._transfer.table.object_table import ObjectTable


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(block, "LONG", 5)
    monkeypatch.setattr(block, "ITEMS", 4)
    monkeypatch.setattr(cache, "_SMALLEST", 0)


def assert_sound(table):
    """Each entry knows how many hold it, and each block which of its nodes they hold."""
    entries = table.entries()
    holders = collections.Counter(child for entry in entries for child in entry.children)
    assert set(holders) <= set(entries)
    assert sum(entry.holders - holders[entry] for entry in entries) == 1  # the variables
    for entry in entries:
        if entry.kind is kinds.BULK:
            assert set(table._claims[entry]) == {each for each in entries if entry in each.children}
            assert all(table.block_around(node) is entry and not table.entry_of(node) for node in entry.obj.nodes)
    assert len(table._inside) == sum(len(entry.obj.addresses) for entry in entries if entry.kind is kinds.BULK)


def take_turns(seed):
    """Gives how many blocks there were at first, and how many of them were split."""
    rng, model = random.Random(seed), start(seed)
    fast, general = pair(start(seed)), pair(start(seed), uses_blocks=False)
    formed = len(fast[0].blocks())
    for turn in range(8):
        side, changes, turn_seed = rng.randrange(2), rng.randrange(3), rng.random()
        copies = [model, fast[side].variables, general[side].variables]
        # Names of the other side's that were never sent must go on meaning the same objects.
        aliases = [pick(random.Random(turn), each) for each in (model, fast[1 - side].variables)]
        for variables in copies:
            same = random.Random(turn_seed)
            for _ in range(changes):
                change(same, variables)
        for sides in (fast, general):
            sides[side].send_to(sides[1 - side])
        expected = describe(model)
        for each in (*fast, *general):
            assert describe(each.variables) == expected, (seed, turn)
            assert_sound(each.table)
        assert describe([fast[1 - side].variables, aliases[1]]) == describe([model, aliases[0]]), (seed, turn)
    return formed, len(fast[0].table._split)


@pytest.mark.parametrize("first", range(0, 60, 30))
def test_changes_on_either_side_arrive_in_place(first):
    formed, split = map(sum, zip(*map(take_turns, range(first, first + 30)), strict=True))
    assert formed > 50 and split > 25


def launch(variables, kept):
    table = ObjectTable(in_kernel=True, watch=False)
    table.cache = kept
    with delta.Outbox(table) as outbox:
        span = outbox.pack(variables, new=table.survey([variables]).entries)
        return delta.unpack(ObjectTable(in_kernel=False), outbox.segment, span).value, outbox.tokens


def test_a_launch_never_gets_an_old_bundle():
    reused = 0
    for seed in range(60):
        rng, variables, kept, earlier = random.Random(seed), start(seed), cache.Cache(), []
        for turn in range(6):
            arrived, tokens = launch(variables, kept)
            assert describe(arrived) == describe(variables), (seed, turn)
            reused += len(set(tokens).intersection(earlier))
            earlier = tokens
            change(rng, variables)
    assert reused > 200


def test_a_digest_follows_the_value_and_not_the_blocks():
    def digest(variables, *, uses_blocks=True, split=0):
        table = ObjectTable(in_kernel=False)
        table.uses_blocks = uses_blocks
        table.singly([entry for entry in table.survey([variables]).entries if entry.kind is kinds.BULK][:split])
        return digests.digest(table, variables)

    for seed in range(40):
        variables = start(seed)
        before, values, text = digest(variables), describe(variables), repr(describe(variables, aliases=False))
        assert before == digest(start(seed), uses_blocks=False) == digest(start(seed), split=1), seed
        change(random.Random(seed), variables)
        if describe(variables) == values:
            assert digest(variables) == before, seed
        elif repr(describe(variables, aliases=False)) != text:
            assert digest(variables) != before, seed
