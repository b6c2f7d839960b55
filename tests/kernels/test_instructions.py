"""The instruction counter, on code short enough to count by eye."""

import re

from instructions import parse

NESTED = """
/*0000*/ MOV R0, RZ ;
/*0010*/ LDG.E R1, desc[UR4][R2.64] ;
/*0020*/ HMMA.1688.F32.TF32 R4, R8, R12, R4 ;
/*0030*/ HGMMA.64x32x8.F32.TF32 R40, R200, gdesc[UR52], R40 ;
/*0040*/ @!P0 BRA 0x20 ;
/*0050*/ @P1 CALL.REL.NOINC 0x70 ;
/*0060*/ BRA 0x10 ;
/*0070*/ CALL.REL.NOINC 0xa0 ;
/*0080*/ FADD R0, R0, R1 ;
/*0090*/ EXIT ;
/*00a0*/ MUFU.RCP R0, R0 ;
/*00b0*/ RET.REL.NODEC R2 0x0 ;
/*00c0*/ BRA 0xc0 ;
"""


def test_a_call_costs_its_subroutine_and_a_wgmma_its_width():
    once = dict.fromkeys(("MOV", "LDG", "CALL", "MUFU", "RET", "FADD", "EXIT"), 1)
    assert parse(NESTED).counts() == once | {"MMA": 1 + 4, "BRA": 3}


def test_loops_are_found_by_what_they_do():
    kernel = parse(NESTED)
    (outer,), (inner,) = kernel.multiplying_loops(), kernel.products()
    assert outer.own == {"LDG": 1, "BRA": 2} and inner.own == {"MMA": 5, "BRA": 1}
    assert not parse(re.sub("HG?MMA", "FFMA", NESTED)).products()
