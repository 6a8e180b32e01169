"""DWARF call frame instructions, reduced to what finds the caller on x86-64.

The canonical frame address (CFA) is the stack pointer before the call, so the return address lies just
under it. It is given from RSP or RBP, and so RBP is the only register that has to be restored on the way.
Where the other callee-saved registers are is only noted, for the few frames whose variables are wanted.
"""

from opprofd.daemon.linux.elf import DamagedError

# Where the CFA is. Plain numbers, since the unwinder compares them for every frame.
FROM_SP = 0  # rsp + offset
FROM_BP = 1  # rbp + offset
BEHIND_BP = 2  # the word at rbp + offset, in functions that realign the stack
ROOT = 3  # nowhere: this is the thread's first function
UNKNOWN = 4

# Where the caller's RBP is.
BP_KEPT = 0
BP_AT_CFA = 1
BP_AT_BP = 2

SAVED_REGISTERS = ("rbx", "rbp", "r12", "r13", "r14", "r15")
_SAVED_COLUMNS = (3, 6, 12, 13, 14, 15)
_RBP, _RSP, _RETURN_ADDRESS = 6, 7, 16
_DW_OP_DEREF, _DW_OP_BREG_RBP = 0x06, 0x76
_PLT_EXPRESSION = bytes([0x77, 0x08, 0x80, 0x00])  # begins rsp + 8, rip

_DW_CFA_ADVANCE_LOC, _DW_CFA_OFFSET, _DW_CFA_RESTORE = 0x40, 0x80, 0xC0
_OPERAND_BITS = 0x3F
_DW_CFA_NOP = 0x00
_ADVANCE_BYTES = {0x02: 1, 0x03: 2, 0x04: 4}  # DW_CFA_advance_loc1, 2 and 4
_DW_CFA_OFFSET_EXTENDED = 0x05
_DW_CFA_RESTORE_EXTENDED = 0x06
_DW_CFA_UNDEFINED = 0x07
_DW_CFA_SAME_VALUE = 0x08
_DW_CFA_REGISTER = 0x09
_DW_CFA_REMEMBER_STATE = 0x0A
_DW_CFA_RESTORE_STATE = 0x0B
_DW_CFA_DEF_CFA = 0x0C
_DW_CFA_DEF_CFA_REGISTER = 0x0D
_DW_CFA_DEF_CFA_OFFSET = 0x0E
_DW_CFA_DEF_CFA_EXPRESSION = 0x0F
_DW_CFA_EXPRESSION = 0x10
_DW_CFA_OFFSET_EXTENDED_SF = 0x11
_DW_CFA_DEF_CFA_SF = 0x12
_DW_CFA_DEF_CFA_OFFSET_SF = 0x13
_DW_CFA_VAL_EXPRESSION = 0x16
_DW_CFA_GNU_ARGS_SIZE = 0x2E


Saves = tuple[int | None, ...]
"""For each of SAVED_REGISTERS, the caller's value's offset from the CFA: 0 if untouched, None if unknown."""
Rule = tuple[int, int, int, int, Saves]
"""Where the CFA is and its offset, where the caller's RBP is and its offset, and the saved registers."""

NOTHING_SAVED: Saves = (0,) * len(SAVED_REGISTERS)
UNKNOWN_RULE: Rule = (UNKNOWN, 0, BP_KEPT, 0, (None,) * len(SAVED_REGISTERS))
AT_ENTRY: Rule = (FROM_SP, 8, BP_KEPT, 0, NOTHING_SAVED)


class Cursor:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise DamagedError("unwind data ends early")
        return self.data[start : self.position]

    def integer(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def leb128(self, signed: bool = False) -> int:
        data, at = self.data, self.position
        if at < len(data) and data[at] < 0x40:  # nearly all are this small
            self.position += 1
            return data[at]
        value = shift = 0
        for byte in data[at : at + 10]:
            self.position += 1
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value
        raise DamagedError("a number has no end")

    def block(self) -> bytes:
        return self.take(self.leb128())

    def rest(self) -> bytes:
        return self.data[self.position :]


def interpret(program: bytes, code_factor: int, data_factor: int) -> tuple[list[int], list[Rule]]:
    """The offsets into a function at which the rule changes, and the rule from each one on."""
    cursor = Cursor(program)
    offsets: list[int] = []
    rules: list[Rule] = []
    remembered: list[Rule] = []
    location, is_root = 0, False
    cfa, cfa_offset, bp, bp_offset, saves = UNKNOWN, 0, BP_KEPT, 0, NOTHING_SAVED

    def end_row() -> None:
        rule = (ROOT if is_root else cfa, cfa_offset, bp, bp_offset, saves)
        if not rules or rule != rules[-1]:
            offsets.append(location)
            rules.append(rule)

    while cursor.position < len(program):
        opcode = program[cursor.position]
        cursor.position += 1
        primary, operand = opcode & ~_OPERAND_BITS, opcode & _OPERAND_BITS
        if primary == _DW_CFA_ADVANCE_LOC or opcode in _ADVANCE_BYTES:
            end_row()
            location += (operand if primary else cursor.integer(_ADVANCE_BYTES[opcode])) * code_factor
        elif opcode == _DW_CFA_DEF_CFA_OFFSET:
            cfa_offset = cursor.leb128()
        elif primary == _DW_CFA_OFFSET or opcode in (_DW_CFA_OFFSET_EXTENDED, _DW_CFA_OFFSET_EXTENDED_SF):
            register = operand if primary else cursor.leb128()
            offset = cursor.leb128(opcode == _DW_CFA_OFFSET_EXTENDED_SF) * data_factor
            saves = _with_save(saves, register, offset)
            if register == _RBP:
                bp, bp_offset = BP_AT_CFA, offset
        elif primary == _DW_CFA_RESTORE or opcode in (_DW_CFA_RESTORE_EXTENDED, _DW_CFA_SAME_VALUE):
            register = operand if primary else cursor.leb128()
            saves = _with_save(saves, register, 0)
            if register == _RBP:
                bp, bp_offset = BP_KEPT, 0
        elif opcode == _DW_CFA_NOP:
            pass
        elif opcode == _DW_CFA_REMEMBER_STATE:
            remembered.append((cfa, cfa_offset, bp, bp_offset, saves))
        elif opcode == _DW_CFA_RESTORE_STATE and remembered:
            cfa, cfa_offset, bp, bp_offset, saves = remembered.pop()
        elif opcode in (_DW_CFA_DEF_CFA, _DW_CFA_DEF_CFA_SF, _DW_CFA_DEF_CFA_REGISTER):
            cfa = {_RSP: FROM_SP, _RBP: FROM_BP}.get(cursor.leb128(), UNKNOWN)
            if opcode != _DW_CFA_DEF_CFA_REGISTER:
                cfa_offset = (
                    cursor.leb128() if opcode == _DW_CFA_DEF_CFA else cursor.leb128(True) * data_factor
                )
        elif opcode == _DW_CFA_DEF_CFA_OFFSET_SF:
            cfa_offset = cursor.leb128(True) * data_factor
        elif opcode == _DW_CFA_DEF_CFA_EXPRESSION:
            cfa, cfa_offset = _cfa_expression(cursor.block())
        elif opcode in (_DW_CFA_EXPRESSION, _DW_CFA_VAL_EXPRESSION):
            register, (offset_from_bp, rest) = cursor.leb128(), _from_bp(cursor.block())
            saves = _with_save(saves, register, None)
            if register == _RBP and opcode == _DW_CFA_EXPRESSION and offset_from_bp is not None and not rest:
                bp, bp_offset = BP_AT_BP, offset_from_bp
        elif opcode == _DW_CFA_UNDEFINED:
            register = cursor.leb128()
            saves = _with_save(saves, register, None)
            is_root |= register == _RETURN_ADDRESS
        elif opcode == _DW_CFA_REGISTER:
            saves = _with_save(saves, cursor.leb128(), None)
            cursor.leb128()
        elif opcode == _DW_CFA_GNU_ARGS_SIZE:
            cursor.leb128()
        else:  # its length is unknown, so nothing after it can be read
            cfa = UNKNOWN
            break
    end_row()
    return offsets, rules


def _with_save(saves: Saves, register: int, offset: int | None) -> Saves:
    if register not in _SAVED_COLUMNS:
        return saves
    index = _SAVED_COLUMNS.index(register)
    return (*saves[:index], offset, *saves[index + 1 :])


def _cfa_expression(expression: bytes) -> tuple[int, int]:
    if expression.startswith(_PLT_EXPRESSION):
        return FROM_SP, 8  # true of a stub's jump, which is all that runs once its symbol is bound
    offset, rest = _from_bp(expression)
    return (BEHIND_BP, offset) if offset is not None and rest == bytes([_DW_OP_DEREF]) else (UNKNOWN, 0)


def _from_bp(expression: bytes) -> tuple[int | None, bytes]:
    """`n` of an expression that begins with rbp + n, and the rest of it."""
    if not expression or expression[0] != _DW_OP_BREG_RBP:
        return None, expression
    cursor = Cursor(expression, 1)
    return cursor.leb128(True), cursor.rest()
