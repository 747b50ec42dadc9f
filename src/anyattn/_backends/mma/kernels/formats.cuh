// The form in which numbers reach the tensor cores.
//
// float16 goes as it is, and from sm80 on so does bfloat16. All else is CONVERTED to float16, whose range is small. So
// each row is first divided by its size, a power of two, and the sizes are multiplied back into the float32 results.
// With two PARTS, a second float16 holds what the first has rounded off, and three products give 22 bits.
#pragma once
#include "ptx.cuh"

#define CONVERTED (FLOAT32 || (!FLOAT16 && SM < 80))

#ifndef RAW
#define RAW 0  // see raw.cuh
#endif

#if FLOAT32 || RAW
#define OPERAND "f16"
#else
#define OPERAND ELEMENT
#endif

#if SM < 75
#include "instructions_sm70.cuh"
#else
#include "instructions.cuh"
#endif

// Converting puts a row's largest number between TOP and 2 TOP.
constexpr float TOP = 1 << 14;

struct Size {
  float value;  // the largest power of two within the row's largest magnitude, or 2^-112 if that is larger

  static DEVICE Size of(float largest) { return {__int_as_float(clamp(__float_as_int(largest) >> 23, 15, 254) << 23)}; }
  DEVICE float to_top() const { return __int_as_float((2 * 127 + 14 << 23) - __float_as_int(value)); }

  // A product's result is to be multiplied by this for the left operand, and by `value` for the right one.
  DEVICE float on_the_left() const { return value * (1 / (TOP * TOP)); }
};

DEVICE float largest(float so_far, float2 x) { return fmaxf(so_far, fmaxf(fabsf(x.x), fabsf(x.y))); }

struct Converted {
  Pair part[2];

  DEVICE Converted(float2 x, Size size) {
    x = {x.x * size.to_top(), x.y * size.to_top()};
    part[0] = pack_halves(x.x, x.y);
    const float2 kept = unpack_halves(part[0]);
    part[1] = pack_halves(x.x - kept.x, x.y - kept.y);
  }
};

struct Operand {
  Fragment part[PARTS];
};

// Adds a product to 16 columns of `d`, and the terms with a second part to those of `small`. Tensor cores round toward
// zero, so the fewer additions a large sum sees, the better.
template <bool RIGHT_BY_ROWS, bool TRANSPOSED = false>
DEVICE void multiply(float* d, float* small, const Operand& a, const Operand& b) {
  multiply<false, RIGHT_BY_ROWS>(d, a.part[0], b.part[0]);
  // A transposed product takes its terms in the same order, and so has the same bits.
  UNROLL for (int n = 0; n < 2 * (PARTS - 1); n++)
    multiply<false, RIGHT_BY_ROWS>(small, a.part[n ^ TRANSPOSED], b.part[n ^ !TRANSPOSED]);
}

// A left operand of 16 rows and 16 STEPS columns, in registers.
template <int STEPS>
struct Left {
  Operand steps[STEPS];
  float factor[2];  // with CONVERTED: `Size::on_the_left` of the thread's two rows

  // two(i) is pair i of an accumulator.
  template <class Two>
  DEVICE void convert(Two two) {
    Size size[2];
    UNROLL for (int half = 0; half < 2; half++) {
      float most = 0;
      UNROLL for (int i = half; i < 4 * STEPS; i += 2) most = largest(most, two(i));
      size[half] = Size::of(quad_max(most));
      factor[half] = size[half].on_the_left();
    }
    UNROLL for (int part = 0; part < PARTS; part++)
      take([&](int i) { return Converted(two(i), size[i % 2]).part[part]; }, part);
  }

  // pair(i) is pair i of a packed accumulator.
  template <class Pairs>
  DEVICE void take(Pairs pair, int part = 0) {
    UNROLL for (int k = 0; k < STEPS; k++) {
      const Pair four[4] = {pair(4 * k), pair(4 * k + 1), pair(4 * k + 2), pair(4 * k + 3)};
      steps[k].part[part] = as_left(four);
    }
  }
};
