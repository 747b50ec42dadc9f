// k and v in float8. CACHE is the bits of its exponent, 4 or 5, or 0 where they are stored as q is.
#pragma once
#include "ptx.cuh"

#if CACHE
using Cached = unsigned char;
#else
using Cached = Element;
#endif

// Eight neighbours, with the functions of `Elements`. Both 16-bit formats hold any float8 exactly.
struct alignas(8) Float8s {
  unsigned words[2];

  DEVICE float2 two(int i) const { return unpack_halves(halves(i)); }
  DEVICE Pair pair(int i) const { return FLOAT16 ? halves(i) : pack(two(i).x, two(i).y); }

  DEVICE Pair halves(int i) const {
    Pair x = __byte_perm(words[i / 2], 0, i % 2 ? 0x3424 : 0x1404);  // an e5m2 is the upper byte of a float16
#if CACHE == 4 && SM >= 80 && __CUDA_ARCH__ >= 900
    // Given so, either half is read where it lies. A shift would take an instruction.
    if (i % 2) asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f16x2.e4m3x2 %0, b;}" : "=r"(x) : "r"(words[i / 2]));
    else asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f16x2.e4m3x2 %0, a;}" : "=r"(x) : "r"(words[i / 2]));
#elif CACHE == 4
    // Moved down by a bit, it is a float16 of 1/256 its value. Only a NaN carries into the exponent's spare bit.
    const Pair size = x >> 1 & 0x3f803f80;
    x = x & 0x80008000 | size | size + 0x00800080 & 0x40004000;
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(0x5c005c00));
#endif
    return x;
  }
};

DEVICE Float8s eight_at(const unsigned char* first) { return *reinterpret_cast<const Float8s*>(first); }
