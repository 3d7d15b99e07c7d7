"""Reads and changes which names a function's code looks up."""

from __future__ import annotations

import dis
import sys
from types import CodeType
from typing import Mapping

# From Python 3.11 the lowest bit of LOAD_GLOBAL's argument is a flag.
_FLAG_BITS = 1 if sys.version_info >= (3, 11) else 0


def names_in(code: CodeType) -> set[str]:
    """Those of globals and of attributes, in inner functions too."""
    return set(code.co_names).union(*map(names_in, _inner(code)))


def globals_in(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*map(globals_in, _inner(code)))


def with_globals_renamed(code: CodeType, renamed: Mapping[str, str]) -> CodeType:
    """Code that reads each of those globals under its new name. An attribute of the same name keeps it."""
    names, instructions = list(code.co_names), bytearray(code.co_code)
    steps = [step for step in dis.get_instructions(code) if step.opcode in dis.hasname and step.argval in renamed]
    for name, new_name in renamed.items():
        uses = [step for step in steps if step.argval == name]
        loads = [step for step in uses if step.opname == "LOAD_GLOBAL"]
        if loads and loads == uses:
            names[names.index(name)] = new_name
        elif loads and len(names) << _FLAG_BITS < 256:  # A longer argument would not fit its instruction.
            for step in loads:
                instructions[step.offset + 1] = len(names) << _FLAG_BITS | instructions[step.offset + 1] & _FLAG_BITS
            names.append(new_name)
    constants = [with_globals_renamed(item, renamed) if isinstance(item, CodeType) else item for item in code.co_consts]
    if sys.version_info >= (3, 8):
        return code.replace(co_code=bytes(instructions), co_consts=tuple(constants), co_names=tuple(names))
    sizes = (code.co_argcount, code.co_kwonlyargcount, code.co_nlocals, code.co_stacksize, code.co_flags)
    source = (code.co_filename, code.co_name, code.co_firstlineno, code.co_lnotab)
    tables = (bytes(instructions), tuple(constants), tuple(names), code.co_varnames)
    return CodeType(*sizes, *tables, *source, code.co_freevars, code.co_cellvars)


def _inner(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]
