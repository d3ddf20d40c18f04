"""Compiles each generated function once in a run of the tests, however many kernels hold it.

Compiling takes most of the suite's time, and kernels that differ in one option have many functions
in common. LLVM never inlines one into another, so a kernel that calls an earlier kernel's copy runs
the same instructions. Most of the processes that tests start load whole kernels, as users do.
"""

import hashlib
import os
import pickle
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from anyattn._backends.cpu import kernels
from anyattn._jit import compiler, loader
from anyattn._jit.cache import key_of
from anyattn._jit.ir import current

_LOCAL, _GLOBAL = re.compile(r"(?<=[%\n])(v\d+)\b"), re.compile(r"@([\w.]+)")
_PURE = re.compile(r"%(v\d+) = (?:getelementptr|add|sub|mul|udiv|load (?!atomic|volatile))")
_HEADER = re.compile(r"define \w+ (.+?\))")
_addresses = {}


@cache
def _folder():
    """The workers share it. It has a file for each function's code, and each kernel's names."""
    folder = Path(os.environ["ANYATTN_CACHE_DIR"], "functions")
    folder.mkdir(exist_ok=True)
    return folder


@dataclass
class _NewFunctions:
    """A program that only declares what has been compiled before."""

    program: compiler.Program
    names: dict = field(default_factory=dict)
    """Each function is renamed for its text, and so for that of all that it calls."""
    old: set = field(default_factory=set)

    def emit(self):
        self.program.emit()
        module = current()
        texts, module.functions = module.functions, {}

        def new_name(name):
            if name in texts and name not in self.names:
                self.names[name] = "itself"
                text = _GLOBAL.sub(
                    lambda it: f"@{new_name(it[1])}", _without_dead_code(texts[name])
                )
                new = self.names[name] = _digest(f"{module.target}{text}")
                text = text.replace("@itself", f"@{new}")
                if (_folder() / new).exists():
                    self.old.add(new)
                    module.functions[new] = f"declare {_HEADER.match(text)[1]}"
                else:
                    module.functions[new] = text.replace("define internal", "define dso_local", 1)
            return self.names.get(name, name)

        for name in texts:
            new_name(name)


def _without_dead_code(text):
    """Each function works out where all its kernel's buffers lie, whichever it uses."""
    used, kept = set(), []
    for line in reversed(text.split("\n")):
        pure = _PURE.match(line)
        if not pure or pure[1] in used:
            used.update(_LOCAL.findall(line))
            kept.append(line)
    return "\n".join(reversed(kept))


def _digest(text):
    """The numbers of values and labels depend on what else the module holds."""
    parts = _LOCAL.split(text)
    numbers = {name: f"v{number}" for number, name in enumerate(dict.fromkeys(parts[1::2]))}
    parts[1::2] = map(numbers.get, parts[1::2])
    return "f" + hashlib.sha256("".join(parts).encode()).hexdigest()


def _address_of(name):
    if name not in _addresses:
        code, new, old = _read(name)
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for symbol in new:
            builder.export_symbol(symbol)
        for symbol in old:
            builder.import_symbol(symbol, _address_of(symbol))
        library = loader.keep_forever(builder.link(loader._engine(), name))
        _addresses.update({symbol: int(library[symbol]) for symbol in new})
    return _addresses[name]


def _write(name, contents):
    partial = _folder() / f"{os.getpid()}.partial"
    partial.write_bytes(pickle.dumps(contents))
    partial.replace(_folder() / name)


def _read(name):
    return pickle.loads((_folder() / name).read_bytes())


def _compile(program, target):
    functions = _NewFunctions(program)
    code = compiler.object_code(functions, target)
    new = set(functions.names.values()) - functions.old
    for name in new:
        _write(name, (code, new, functions.old))
    return functions.names


def start():
    """Fixes the folder now, since some tests move the cache."""
    _folder()
    kernels.load = load


@cache
def load(program, target, *symbols):
    """Stands in for `loader.load`."""
    key = key_of(program, target)
    with loader._lock:
        if not (_folder() / key).exists():
            _write(key, _compile(program, target))
        names = _read(key)
        return {symbol: _address_of(names[symbol]) for symbol in symbols}
