import random

import pytest

from dsec_nodeagent.keeper.output import BLOCK, Output


@pytest.mark.parametrize("seed", range(20))
def test_large_and_small_writes_mix(seed):
    chance = random.Random(seed)
    keep = chance.choice([0, 1000, 3 * BLOCK])
    output, whole, followed = Output(keep), b"", b""
    output.follow(0)
    for _ in range(30):
        output.append(data := chance.randbytes(chance.choice([0, 1, 999, BLOCK - 1, BLOCK, 2 * BLOCK + 5])))
        whole += data
        start, block = output.read(len(followed), chance.randrange(2 * BLOCK))
        assert start == len(followed)
        followed += block
        output.follow(len(followed))
    assert whole.startswith(followed)
    output.follow(None)
    assert (len(output), bytes(output)) == (keep, whole[: keep // 2] + whole[len(whole) - keep // 2 :])
