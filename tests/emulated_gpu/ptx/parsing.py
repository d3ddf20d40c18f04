"""Turns the text of a PTX module into lists of instructions."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# Types that hold two numbers in a register, and the type of each number.
PAIRED = {"f16x2": "f16", "bf16x2": "bf16", "e4m3x2": "e4m3", "e5m2x2": "e5m2"}
TYPES = {
    **{f"{kind}{8 * size}": UNSIGNED[size] for size in UNSIGNED for kind in "bu"},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "tf32": np.dtype("f4"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "pred": np.dtype(bool),
}
TYPES |= {pair: UNSIGNED[2 * TYPES[name].itemsize] for pair, name in PAIRED.items()}

_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\((.*?)\))?\s*([\w$]+)\s*\((.*?)\)[^{;]*([{;])", re.S)
_VARIABLE = re.compile(r"(?:\.align (\d+) )?\.[a-z](\d+) (?:.* )?([\w$]+)(?:\[(\d+)\])?$")
_TABLE = re.compile(r"\.(?:global|const) .*?\.[bu](\d+) ([\w$]+)\[(\d+)\] = \{(.*?)\}")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+")


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple = ()


class Instruction(NamedTuple):
    """`@guard name.modifiers operands`. An operand is a word, a tuple of them or an `Address`."""

    guard: str | None
    name: str
    modifiers: tuple
    types: tuple
    operands: tuple
    text: str

    @property
    def dtype(self):
        return TYPES[self.types[-1]]


class Variable(NamedTuple):
    name: str
    size: int
    alignment: int


@dataclass
class Function:
    parameters: list
    results: list
    code: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)
    """Each label's place in `code`. A table of branch targets has a list of labels instead."""
    locals: list = field(default_factory=list)


class Module(NamedTuple):
    functions: dict
    tables: dict
    """Constant arrays, such as the bits of pi that a sine needs."""
    specialises_warps: bool


def parse(text):
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", text.partition(".section")[0], flags=re.M)
    functions = {}
    for head in _FUNCTION.finditer(text):
        _, results, name, parameters, opening = head.groups()
        if opening == "{":
            functions[name] = Function(_variables(parameters), _variables(results or ""))
            _read_body(functions[name], text, head.end())
    tables = {}
    for bits, name, length, values in _TABLE.findall(text):
        tables[name] = np.zeros(int(length), UNSIGNED[int(bits) // 8])
        tables[name][: values.count(",") + 1] = [int(it) for it in values.split(",")]
    has_named_barriers = re.search(r"\bbar(rier)?\.(sync|arrive)\s+[1-9]", text)
    return Module(functions, tables, bool(has_named_barriers))


def _variables(declarations):
    found = []
    for declaration in filter(str.strip, declarations.split(",")):
        alignment, bits, name, length = _VARIABLE.search(" ".join(declaration.split())).groups()
        size = int(bits) // 8
        found.append(Variable(name, size * int(length or 1), int(alignment or size)))
    return found


def _read_body(function, text, position):
    """Inline assembly reuses its labels, so each is renamed for the braces that it is in."""
    scopes = [(0, {})]
    while scopes:
        statement = _STATEMENT.match(text, position)
        position, (brace, label, words) = statement.end(), statement.groups()
        if brace == "{":
            scopes.append((len(function.code), {}))
        elif brace == "}":
            _rename_labels(function, *scopes.pop())
        elif label:
            last_label = scopes[-1][1][label] = label if label[0] == "$" else f"{label}@{position}"
            function.labels[last_label] = len(function.code)
        elif words.startswith(".branchtargets"):
            function.labels[last_label] = words.replace(",", " ").split()[1:]
        elif words.startswith(".local"):
            function.locals += _variables(words)
        elif words and words[0] != ".":
            function.code.append(_instruction(" ".join(words.split())))


def _rename_labels(function, start, names):
    for place in range(start, len(function.code)) if names else ():
        it = function.code[place]
        if it.name == "bra" and it.operands[0] in names:
            function.code[place] = it._replace(operands=(names[it.operands[0]],))


def _instruction(text):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?([\w.:]+)(.*)", text).groups()
    name, *modifiers = (word.partition("::")[0] for word in opcode.split("."))
    types = tuple(word for word in modifiers if word in TYPES)
    operands = tuple(map(_operand, _OPERAND.findall(rest.replace(" ", ""))))
    return Instruction(guard, name, tuple(modifiers), types, operands, text)


def _operand(text):
    if text[0] == "[":
        place, _, coordinates = text[1:-1].partition(",")
        base, _, offset = place.partition("+")
        return Address(base, int(offset or "0", 0), coordinates and _operand(coordinates))
    if text[0] in "{(":
        return tuple(text[1:-1].split(","))
    return tuple(text.split("|")) if "|" in text else text


def words(operand):
    return (operand,) if isinstance(operand, str) else operand
