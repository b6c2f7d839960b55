"""The instruction counter, on code short enough to count by eye."""

import pytest
from instructions import Loop, executed, parse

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


def test_loops_multiply_and_a_call_costs_its_subroutine():
    counts = executed(parse(NESTED), Loop(3, Loop(10)))
    once = dict.fromkeys(("MOV", "CALL", "MUFU", "RET", "FADD", "EXIT"), 1)
    assert counts == once | {"LDG": 3, "MMA": 30 * (1 + 4), "BRA": 30 + 3 * 2}


def test_loops_that_differ_from_the_compiled_ones_are_refused():
    with pytest.raises(AssertionError, match="expected 0 loops"):
        executed(parse(NESTED), Loop(3))
