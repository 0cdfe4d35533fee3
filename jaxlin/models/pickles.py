"""Reading a pickle as data. Nothing that it names is imported or called, as `pickle.load` would."""

import pickletools
from typing import Any, NamedTuple


class Global(NamedTuple):
    name: str  # such as "torch.FloatStorage"


class Call(NamedTuple):
    function: Any
    arguments: Any


class Persistent(NamedTuple):
    """A reference to something outside the pickle."""

    id: Any


CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def read(data: bytes) -> Any:
    """The pickled value, with a `Call` for each object. Dicts keep only string keys. Bad data raises ValueError."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks that marks have set aside
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(data):
            if pickletools.markobject in opcode.stack_before:
                items, stack = stack, outer.pop()
            else:  # a container that is filled stays where it is
                count = len(opcode.stack_before) - (opcode.name in ("APPEND", "SETITEM", "BUILD", "MEMOIZE"))
                items = [stack.pop() for _ in range(count)][::-1]
            match opcode.name:
                case "STOP":
                    return items[0]
                case "PROTO" | "FRAME" | "BUILD" | "ADDITEMS":
                    pass
                case "MARK":
                    outer.append(stack)
                    stack = []
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "APPEND" | "APPENDS":
                    if isinstance(stack[-1], list):
                        stack[-1] += items
                case "SETITEM" | "SETITEMS":
                    if isinstance(stack[-1], dict):
                        pairs = zip(items[::2], items[1::2], strict=True)
                        stack[-1] |= {key: value for key, value in pairs if isinstance(key, str)}
                case _:
                    stack.append(_value(opcode, argument, items))
    except (IndexError, KeyError, OverflowError) as error:
        raise ValueError(f"its pickle is malformed ({error!r})") from error
    raise AssertionError("genops ends with STOP, or raises")


def _value(opcode: pickletools.OpcodeInfo, argument: Any, items: list[Any]) -> Any:
    match opcode.name, items:
        case "GLOBAL", _:
            return Global(argument.replace(" ", "."))
        case "STACK_GLOBAL", [str(module), str(name)]:
            return Global(f"{module}.{name}")
        case ("EMPTY_DICT", _) | ("REDUCE", [Global("collections.OrderedDict"), _]):
            return {}
        case "EMPTY_LIST" | "EMPTY_SET", _:
            return []
        case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET", _:
            return tuple(items)
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [function, arguments, *_]:
            return Call(function, arguments)
        case "BINPERSID", [reference]:
            return Persistent(reference)
        case name, _ if name in CONSTANTS:
            return CONSTANTS[name]
        case name, [] if name.startswith(("BIN", "SHORT_BIN")) or name in ("LONG1", "LONG4"):
            return argument
    raise ValueError(f"its pickle has the opcode {opcode.name}, which torch.save does not write there")
