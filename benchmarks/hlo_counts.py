"""Counts the kernels, memory traffic and host synchronisations in one call of a program compiled for a GPU."""

import math
import re
from collections import Counter
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.+?) ([a-z][a-z-]*)\((.*)")
_ALIASING_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "fusion-done"}
_SLICING_OPCODES = {"gather", "slice", "dynamic-slice"}
_UPDATE_OPERAND = {"scatter": -1, "dynamic-update-slice": 1}  # these write in place


class _Instruction(NamedTuple):
    byte_count: int  # of its result
    opcode: str
    operands: list[str]
    text: str


_Computation = dict[str, _Instruction]


def count_hlo(text: str) -> Counter[str]:
    """The `kernels`, `bytes` and `host_syncs` of optimised HLO.

    A conditional and a loop of unknown length each count as one host synchronisation, and their bodies are left out.
    """
    computations = {
        "ENTRY" if is_entry else name: _parse_computation(body) for is_entry, name, body in _COMPUTATION.findall(text)
    }

    def count_computation(computation: _Computation) -> Counter[str]:
        counts: Counter[str] = Counter()
        for byte_count, opcode, operands, text in computation.values():
            callee = re.search(r"(?:calls|body|to_apply)=%([^\s,]+)", text)
            trip_count = re.search(r"known_trip_count\D*(\d+)", text)
            if callee and (opcode == "call" or trip_count):
                repeats = int(trip_count[1]) if trip_count else 1
                counts += Counter({k: repeats * x for k, x in count_computation(computations[callee[1]]).items()})
            elif opcode in ("while", "conditional"):
                counts["host_syncs"] += 1
            elif callee and opcode in ("fusion", "fusion-start"):
                counts += Counter(kernels=1, bytes=_count_fusion_bytes(computations[callee[1]]))
            elif opcode not in _ALIASING_OPCODES:
                counts += Counter(kernels=1, bytes=byte_count + sum(computation[x].byte_count for x in operands))
        return counts

    return count_computation(computations["ENTRY"])


def _parse_computation(body: str) -> _Computation:
    instructions = {}
    for name, shape, opcode, rest in _INSTRUCTION.findall(body):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
        arrays = arrays[:1] if opcode == "custom-call" else arrays  # the others are a library's workspace
        sizes = (int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays)
        operands = re.findall(r"%([^\s,]+)", rest.partition(")")[0])
        instructions[name] = _Instruction(sum(sizes), opcode, operands, rest)
    return instructions


def _count_fusion_bytes(fusion: _Computation) -> int:
    """Its inputs and outputs. Of an array that is sliced or updated in place, only the part that is accessed counts."""
    *_, (root_name, root) = fusion.items()
    accessed = {root_name: root.byte_count}
    written = root.byte_count
    for name, (byte_count, opcode, operands, _) in reversed(fusion.items()):
        sizes = [fusion[x].byte_count for x in operands]
        if opcode in _UPDATE_OPERAND:
            written, sizes[0] = written - byte_count + sizes[_UPDATE_OPERAND[opcode]], 0
        elif opcode in _SLICING_OPCODES or (opcode in ("bitcast", "reshape", "transpose")):
            sizes[0] = accessed.get(name, 0)
        for operand, size in zip(operands, sizes, strict=True):
            accessed[operand] = min(accessed.get(operand, 0) + size, fusion[operand].byte_count)
    return written + sum(accessed.get(name, 0) for name, x in fusion.items() if x.opcode == "parameter")
