"""Text and key names, as QEMU's key codes on a US keyboard."""

import re
import string

from dsec_schemas.errors import InvalidRequest

_SIGNS = {
    "`~": "grave_accent",
    "-_": "minus",
    "=+": "equal",
    "[{": "bracket_left",
    "]}": "bracket_right",
    "\\|": "backslash",
    ";:": "semicolon",
    "'\"": "apostrophe",
    ",<": "comma",
    ".>": "dot",
    "/?": "slash",
    **{digit + shifted: digit for digit, shifted in zip(string.digits, ")!@#$%^&*(", strict=True)},
    **{letter + letter.upper(): letter for letter in string.ascii_lowercase},
}
_CHARACTERS = {
    **{pair[0]: [code] for pair, code in _SIGNS.items()},
    **{pair[1]: ["shift", code] for pair, code in _SIGNS.items()},
    " ": ["spc"],
    "\n": ["ret"],
    "\t": ["tab"],
    "\b": ["backspace"],
}
_OWN_NAMES = "shift ctrl alt tab esc backspace delete insert home end up down left right menu pause print sysrq"
_NAMES = {
    **{name: name for name in (*_OWN_NAMES.split(), *_SIGNS.values(), *(f"f{number}" for number in range(1, 13)))},
    "enter": "ret",
    "return": "ret",
    "space": "spc",
    "escape": "esc",
    "del": "delete",
    "control": "ctrl",
    "pageup": "pgup",
    "pagedown": "pgdn",
    "capslock": "caps_lock",
    "numlock": "num_lock",
    "altgr": "alt_r",
    **{name: name for name in ("ret", "spc", "pgup", "pgdn")},
    **dict.fromkeys(("super", "meta", "win", "cmd"), "meta_l"),
}


def typed(text: str) -> list[list[str]]:
    """The keys to hold together for each character."""
    try:
        return [_CHARACTERS[character] for character in text.replace("\r\n", "\n")]
    except KeyError as error:
        raise InvalidRequest(f"a US keyboard has no key for {error.args[0]!r}; nothing was typed") from None


def chord(text: str) -> list[str]:
    """`ctrl+c` or `ctrl-c`, in any case. A letter alone keeps its case."""
    if text in _CHARACTERS:
        return _CHARACTERS[text]
    codes = []
    for part in re.split(r"(?<=[^+-])[+-]", text.replace(" ", "").lower()):
        if name := _NAMES.get(part) or _NAMES.get(part.replace("_", "")):
            codes.append(name)
        elif part in _CHARACTERS:
            codes += _CHARACTERS[part]
        else:
            raise InvalidRequest(f"there is no key {part[:40]!r}; keys are named like 'a', 'enter' and 'ctrl+alt+f2'")
    return list(dict.fromkeys(codes))
