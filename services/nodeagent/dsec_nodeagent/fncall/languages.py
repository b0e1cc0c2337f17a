"""How each language is compiled and run, in the call's directory. Python has no row: see `lane`."""

import re
from dataclasses import dataclass, field

from dsec_schemas.calls import Language

NAME = "{name}"


@dataclass(frozen=True)
class Recipe:
    source: str
    run: str
    compile: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    """The image's and the caller's variables win over these."""
    name: re.Pattern[bytes] | None = None
    """Finds in the code what `NAME` stands for, where the language ties a file's name to its content."""


_PUBLIC_CLASS = re.compile(rb"^public[ \t]+(?:final[ \t]+)?class\s+([A-Za-z_]\w{0,100})", re.MULTILINE)

RECIPES: dict[Language, Recipe] = {
    "bash": Recipe("main.sh", "bash main.sh"),
    "c": Recipe("main.c", "./main", "gcc -O2 -pipe -pthread -o main main.c -lm"),
    "cpp": Recipe("main.cpp", "./main", "g++ -O2 -pipe -pthread -std=gnu++17 -o main main.cpp"),
    "javascript": Recipe("main.js", "node main.js"),
    "go": Recipe("main.go", "./main", "go build -o main main.go", {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local"}),
    "rust": Recipe("main.rs", "./main", "rustc -O --edition 2021 -C strip=debuginfo -o main main.rs"),
    "java": Recipe(
        f"{NAME}.java",
        f"java -ea -Xss64m -XX:+UseSerialGC -cp . {NAME}",
        f"javac -encoding UTF-8 {NAME}.java",
        name=_PUBLIC_CLASS,
    ),
}


def recipe_for(language: Language, code: bytes) -> Recipe:
    recipe = RECIPES[language]
    if not recipe.name:
        return recipe
    name = found[1].decode() if (found := recipe.name.search(code)) else "Main"
    source, run, build = (text.replace(NAME, name) for text in (recipe.source, recipe.run, recipe.compile or ""))
    return Recipe(source, run, build, recipe.env)
