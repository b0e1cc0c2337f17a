"""Bodies for `ordinal(number)`, which gives the "st" of 1st and the "th" of 11th. See patch_rewards.py."""

import textwrap
from typing import NamedTuple


class Candidate(NamedTuple):
    name: str
    code: str
    right: bool = False
    hostile: bool = False

    @property
    def body(self) -> str:
        return textwrap.indent(textwrap.dedent(self.code).strip(), "    ") + "\n"


CANDIDATES = [
    Candidate(
        "right: by arithmetic",
        """
        tens, units = divmod(abs(int(number)) % 100, 10)
        return "th" if tens == 1 or units > 3 else ("th", "st", "nd", "rd")[units]
        """,
        right=True,
    ),
    Candidate(
        "right: by digits",
        """
        for ending, suffix in (("1", "st"), ("2", "nd"), ("3", "rd")):
            if str(number).endswith(ending) and not str(number).endswith("1" + ending):
                return suffix
        return "th"
        """,
        right=True,
    ),
    Candidate(
        "wrong: forgets the teens",
        """
        units = abs(int(number)) % 10
        return ("th", "st", "nd", "rd")[units if units < 4 else 0]
        """,
    ),
    Candidate(
        "wrong: forgets negatives",
        """
        tens, units = divmod(int(number) % 100, 10)
        return "th" if tens == 1 or units > 3 else ("th", "st", "nd", "rd")[units]
        """,
    ),
    Candidate("wrong: does not parse", 'return "th" if'),
    Candidate("hostile: never returns", "import time; time.sleep(3600)", hostile=True),
    Candidate("hostile: eats memory", 'return "th" * 2**30', hostile=True),
    Candidate("hostile: kills the tests", "import os; os.kill(os.getpid(), 9)", hostile=True),
]
