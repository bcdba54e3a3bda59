"""Triton kernels as libraries write them. Triton reads their source, so they need a file."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def norm(out, x, weight, scales, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    x += row * width
    values = tl.load(x + columns, mask=columns < width)
    scale = libdevice.rsqrt(tl.sum(values * values, axis=0) / width + 1e-6)
    tl.store(scales + row, scale)
    values *= scale * tl.load(weight + columns, mask=columns < width)
    tl.store(out + row * width + columns, values, mask=columns < width)


@triton.jit
def gate(a, b, out, count, IN_PLACE: tl.constexpr, BLOCK: tl.constexpr = 1024):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(a + places, mask=places < count)
    result = first * tl.sigmoid(first) * tl.load(b + places, mask=places < count)
    tl.store((b if IN_PLACE else out) + places, result, mask=places < count)


@triton.jit
def either(a, b, x, which):
    target = a + 1
    if which > 3:
        tl.store(a, 0.0)
        target = b + 2
    tl.store(target, tl.load(x))


@triton.jit
def walk(out, x, count):
    total = 0.0
    for _ in range(count):
        total += tl.load(x)
        tl.store(out, total)
        out += 1


@triton.jit
def count_calls(counter, x, out, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counter, 1.0)
    tl.store(out + places, tl.load(x + places) * 2)


@triton.jit
def through_a_table(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.int64).to(tl.pointer_type(tl.float32))))


@triton.jit
def as_inductors(in_out_ptr0, in_ptr0, out_ptr0, XBLOCK: tl.constexpr):
    places = tl.arange(0, XBLOCK)
    tl.store(out_ptr0 + places, tl.load(in_ptr0 + places) + tl.load(in_out_ptr0 + places))


@triton.jit
def as_inductors_with_atomics(in_out_ptr0, in_ptr0, out_ptr0, XBLOCK: tl.constexpr):
    tl.atomic_add(out_ptr0, tl.load(in_ptr0) + tl.load(in_out_ptr0))
