"""The element types that both torch and safetensors have."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from shardfmt.errors import UnsupportedError, UsageError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, and it prints as torch names it."""

    code: str
    """Its name in a manifest."""
    name: str
    """Its name in torch."""
    bits: int

    @cached_property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def floating(self) -> bool:
        """Whether it holds one real floating-point number, so that it can be cast and averaged."""
        return "float" in self.name and self is not F4_X2

    def to_torch(self) -> torch.dtype:
        import torch

        if not hasattr(torch, self.name):
            raise UnsupportedError(f"torch {torch.__version__} has no dtype {self.name}; upgrade torch")
        dtype: torch.dtype = getattr(torch, self.name)
        return dtype

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return dtype_named, (self.code,)

    def __repr__(self) -> str:
        return self.name


U8 = DType("U8", "uint8", 8)
F4_X2 = DType("F4_X2", "float4_e2m1fn_x2", 8)  # as in torch, an element is a byte that packs two numbers

BY_CODE = {
    dtype.code: dtype
    for dtype in (
        DType("BOOL", "bool", 8),
        U8,
        DType("U16", "uint16", 16),
        DType("U32", "uint32", 32),
        DType("U64", "uint64", 64),
        DType("I8", "int8", 8),
        DType("I16", "int16", 16),
        DType("I32", "int32", 32),
        DType("I64", "int64", 64),
        F4_X2,
        DType("F8_E4M3", "float8_e4m3fn", 8),
        DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 8),
        DType("F8_E5M2", "float8_e5m2", 8),
        DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 8),
        DType("F8_E8M0", "float8_e8m0fnu", 8),
        DType("F16", "float16", 16),
        DType("BF16", "bfloat16", 16),
        DType("F32", "float32", 32),
        DType("F64", "float64", 64),
        DType("C64", "complex64", 64),
    )
}
BY_NAME = {dtype.name: dtype for dtype in BY_CODE.values()}
_SPELLINGS = {
    **BY_NAME,
    **{code.lower(): dtype for code, dtype in BY_CODE.items()},
    **{f"fp{bits}": BY_CODE[f"F{bits}"] for bits in (16, 32, 64)},
}


def dtype_named(dtype: object) -> DType:
    """The type for a torch dtype, or for a name such as `bfloat16`, `BF16` or `fp32`."""
    found = _SPELLINGS.get(str(dtype).strip().lower().removeprefix("torch."))
    if found is None:
        raise UsageError(f"the dtype {dtype} cannot be stored; use one of {', '.join(BY_NAME)}")
    return found
