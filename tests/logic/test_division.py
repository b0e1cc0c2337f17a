"""How lifecycle's replicas divide the shards."""

import random

import pytest

from dsec_lifecycle.peers import divide
from dsec_schemas.sandboxes import SHARDS


@pytest.mark.parametrize("seed", range(20))
def test_replicas_that_act_in_any_order_settle_on_even_shares(seed):
    chance, holdings = random.Random(seed), {"first": set()}
    for _ in range(30):
        if len(holdings) > 1 and chance.random() < 0.3:
            del holdings[chance.choice(sorted(holdings))]
        else:
            holdings[f"{chance.random()}"] = set()
        for _ in range(4):
            for name in chance.sample(sorted(holdings), len(holdings)):
                others = set().union(*(shards for other, shards in holdings.items() if other != name))
                holdings[name] = set(divide(holdings)[name]) - others
        assert sorted(shard for shards in holdings.values() for shard in shards) == list(range(SHARDS))
        sizes = [len(shards) for shards in holdings.values()]
        assert max(sizes) - min(sizes) <= 1


def test_a_newcomer_takes_only_its_share():
    assert divide({"a": range(6), "b": range(6, 12), "c": []}) == {
        "a": [0, 1, 2, 3],
        "b": [6, 7, 8, 9],
        "c": [4, 5, 10, 11],
    }
