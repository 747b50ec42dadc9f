// K and V in eight bits, as round_blocks.cu writes them for forward_eight.cu.
//
// Each whole block of BLOCK_KV keys has one scale for K, which is int8 once its centre is taken off, and one for V,
// which is e4m3. A block is stored as it will lie in shared memory.
#pragma once
#include "centres.cuh"
#include "tiles.cuh"

// Eight-bit products cannot transpose, so V has a row for each of its columns. Two bytes count as one element here.
using RoundedKeys = BlockTile<BLOCK_KV, DIM / 2>;
using RoundedValues = BlockTile<DIM, BLOCK_KV / 2>;

struct Rounded {
  RoundedKeys* keys;  // [KV head][slot]
  RoundedValues* values;
  float2* scales;
  Centres centres;  // only of the sequences that have a whole block
  int slots;

  DEVICE int first_slot(const SideLayout& side, int number) const {
    return side.packed ? side.start(number) / BLOCK_KV : number * (side.size / BLOCK_KV);
  }

  DEVICE int first_block(const Layout& layout, int number, int head) const { return head * slots + first_slot(layout.kv, number); }
};

// Of 16 summed elements, a thread holds 2t, 2t + 1, 2t + 8 and 2t + 9 of an accumulator, but four neighbours of an
// eight-bit operand. Storing the other operand in this order saves any shuffle. Byte i of word t is then this element.
constexpr int element_of(int t, int i) { return 2 * t + i / 2 * 8 + i % 2; }

// x(i) must be within the range of the format.
template <class X>
DEVICE unsigned four_integers(X x) {
  const auto rounded = [&](int i) { return __float_as_int(x(i) + 12582912.f); };  // its low byte is the nearest integer
  return __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40), __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
}

template <class X>
DEVICE unsigned four_floats(X x) {
  unsigned word;
  asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b};}"
      : "=r"(word) : "f"(x(0)), "f"(x(1)), "f"(x(2)), "f"(x(3)));
  return word;
}

constexpr float LARGEST_INTEGER = 127, LARGEST_FLOAT = 448, LEAST_SCALE = 1e-18f;
