"""Structs that Python fills and kernels read. Each is declared once, as a class, and its C++ is generated."""

import ctypes
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args

# A field's annotation is another struct, or `Annotated[its type in Python, its type in C++, an array's length]`.
I32 = Annotated[int, "int"]
U32 = Annotated[int, "u32"]
I64 = Annotated[int, "i64"]
F32 = Annotated[float, "float"]

_SCALARS = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}
_Struct = TypeVar("_Struct")


class Field(NamedTuple):
    name: str
    cpp_type: str
    ctype: Any
    length: int | None


def struct(declared: type[_Struct]) -> type[_Struct]:
    """Makes a ctypes structure with the layout that C++ gives these fields. It may ask for an `ALIGNMENT`."""
    fields = tuple(_field(name, hint) for name, hint in declared.__annotations__.items())
    alignment = max(getattr(declared, "ALIGNMENT", 1), *(_alignment(field.ctype) for field in fields))
    members = {name: value for name, value in vars(declared).items() if name not in ("__dict__", "__weakref__")}
    members |= {"__slots__": (), "_fields_": [*_padded(fields, alignment)], "ALIGNMENT": alignment, "FIELDS": fields}
    return cast(type[_Struct], type(declared.__name__, (ctypes.Structure,), members))


def new(kind: type[_Struct]) -> _Struct:
    """Zeroed, and aligned as the struct asks."""
    structure: Any = kind
    memory = ctypes.create_string_buffer(ctypes.sizeof(structure) + structure.ALIGNMENT)
    return structure.from_buffer(memory, -ctypes.addressof(memory) % structure.ALIGNMENT)


def copy(instance: _Struct) -> _Struct:
    structure: Any = type(instance)
    return structure.from_buffer_copy(instance)


def size(kind: Any) -> int:
    return ctypes.sizeof(kind)


def address(instance: Any) -> int:
    return ctypes.addressof(instance)


def reference(instance: Any) -> Any:
    """For a foreign function that takes a pointer. It keeps the instance alive."""
    return ctypes.byref(instance)


def cpp_fields(kind: Any) -> str:
    """The members, and a check that the compiler lays them out in as many bytes, for the inside of a C++ struct."""
    members = [f"{x.cpp_type} {x.name}{f'[{x.length}]' if x.length else ''};" for x in kind.FIELDS]
    check = f"__device__ void check_size() {{ static_assert(sizeof(*this) == {ctypes.sizeof(kind)}); }}"
    return " ".join([*members, check])


def _field(name: str, hint: Any) -> Field:
    owner, cpp_type, *length = get_args(hint) or (hint, hint.__name__)
    is_struct = isinstance(owner, type) and issubclass(owner, ctypes.Structure)
    ctype = owner if is_struct else ctypes.c_uint64 if cpp_type.endswith("*") else _SCALARS[cpp_type]
    return Field(name, cpp_type, ctype * length[0], length[0]) if length else Field(name, cpp_type, ctype, None)


def _alignment(ctype: Any) -> int:
    return getattr(ctype, "ALIGNMENT", ctypes.alignment(ctype))


def _padded(fields: tuple[Field, ...], alignment: int) -> Iterator[tuple[str, Any]]:
    """Before Python 3.13, ctypes knows no alignment beyond that of a scalar."""
    offset = 0
    for field in fields:
        if gap := -offset % _alignment(field.ctype):
            yield f"_before_{field.name}", ctypes.c_byte * gap
        yield field.name, field.ctype
        offset += gap + ctypes.sizeof(field.ctype)
    if gap := -offset % alignment:
        yield "_end", ctypes.c_byte * gap
