"""Finds the loops in a kernel's SASS, and counts their instructions.

Code that a forward branch or a predicate may skip counts, and so does the whole of a subroutine at
each call. A wgmma counts as the mma instructions that it replaces, so that a kernel gains nothing
from the width of its instructions.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, as in "HMMA.1688.F32.TF32"
    target: int | None  # of a branch or a call


@dataclass
class Block:
    """A kernel or the body of a loop: its own instructions by opcode, and its loops in order."""

    own: Counter = field(default_factory=Counter)
    loops: list["Block"] = field(default_factory=list)

    def counts(self):
        """Its instructions by opcode, with those of each inner loop taken once."""
        return sum((loop.counts() for loop in self.loops), self.own)

    def multiplying_loops(self):
        """Those directly inside it that use the tensor cores."""
        return [loop for loop in self.loops if loop.counts()["MMA"]]

    def products(self):
        """The innermost loops that use the tensor cores."""
        return [it for loop in self.multiplying_loops() for it in loop.products() or [loop]]


def _instructions(sass):
    found = []
    for address, opcode, operands in re.findall(
        r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)([^;]*);", sass
    ):
        assert not opcode.startswith(("BRX", "JMP", "JMX")), "cannot follow an indirect branch"
        jumps = opcode.startswith(("BRA", "CALL"))
        target = int(re.findall(r"0x[0-9a-f]+", operands)[-1], 16) if jumps else None
        if opcode.startswith("CALL") and target == int(address, 16) + 32:
            opcode = "BRA"  # sm_80 leaves a long loop by a call that skips the branch back
        found.append(Instruction(int(address, 16), opcode, target))
    return found


def _cost(instruction, code):
    name = instruction.opcode.partition(".")[0]
    if name == "HMMA":
        return Counter(MMA=1)
    if name == "HGMMA":  # each of its four warps takes 16 rows, and an mma takes 8 columns
        return Counter(MMA=int(re.search(r"\.64x(\d+)x", instruction.opcode)[1]) // 8)
    cost = Counter({name: 1})
    if name == "CALL":
        for callee in code:
            if callee.address >= instruction.target:
                assert callee.target is None or callee.target > callee.address, "a callee loops"
                cost += _cost(callee, code)
                if callee.opcode.startswith("RET"):
                    break
    return cost


def parse(sass):
    """The loops of one kernel, from what `cuobjdump -sass` prints. A backward branch ends one."""
    code = _instructions(sass)
    # Subroutines come after the kernel's own code, and a branch to itself pads the end.
    stops = [i.target for i in code if i.opcode.startswith("CALL") or i.target == i.address]
    own = [i for i in code if i.address < min(stops)]
    loop_ends = {i.target: i.address for i in own if i.target is not None and i.target < i.address}
    open_blocks = [(Block(), min(stops))]
    for instruction in own:
        if (end := loop_ends.get(instruction.address)) is not None:
            outer, outer_end = open_blocks[-1]
            assert end < outer_end, "two loops overlap, and neither holds the other"
            outer.loops.append(Block())
            open_blocks.append((outer.loops[-1], end))
        block, end = open_blocks[-1]
        block.own += _cost(instruction, code)
        if instruction.address == end:
            open_blocks.pop()
    return open_blocks[0][0]
