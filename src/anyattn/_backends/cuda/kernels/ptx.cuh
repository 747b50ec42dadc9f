// Scalar and warp-level instructions. NVRTC gets no CUDA headers, so 16-bit floats are held as integers.
// Every kernel is compiled with SM, the generation whose instructions it may use, and BY_WARPGROUP. Attention kernels also get
// FLOAT16 or FLOAT32 (else bfloat16), DIM and VALUE_DIM (multiples of 8), CACHE (see float8.cuh) and DROPOUT.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITY __int_as_float(0x7f800000)
#define OFFSET_OF(Struct, member) (unsigned long long)__INTADDR__(&((Struct*)0)->member)

#if FLOAT16
#define ELEMENT "f16"
#else
#define ELEMENT "bf16"
#endif

#if FLOAT32
using Element = float;
#else
using Element = unsigned short;
#endif

using Pair = unsigned;  // two 16-bit floats, the first in the low half
using Offset = long long;

constexpr float LOG2E = 1.4426950408889634f, LARGEST = 3.40282347e38f;
constexpr unsigned WARP = 0xffffffff;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
DEVICE int clamp(int x, int low, int high) { return min(max(x, low), high); }

DEVICE int lane() { return threadIdx.x % 32; }

// Tells the compiler that a warp's lanes agree, so that what follows from the value stays in uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(WARP, x, 0); }

DEVICE float warp_sum(float x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) x += __shfl_xor_sync(WARP, x, distance);
  return x;
}

// Over each group of so many neighbouring lanes.
template <int LANES = 32>
DEVICE float warp_max(float x) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, distance));
  return x;
}

// The sum of x over this lane and those below it.
DEVICE int running_sum(int x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(WARP, x, distance);
    if (lane() >= distance) x += below;
  }
  return x;
}

// From sm80 on: starts to copy 16 bytes to shared memory, or to write zeros there.
DEVICE void copy_run(unsigned to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// Waits for this thread's own.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A quad is the four lanes that share a row of an accumulator. sm70 spreads them differently.
constexpr int QUAD_STEP = SM < 75 ? 2 : 1;
DEVICE int quad() { return lane() / (4 * QUAD_STEP) * QUAD_STEP + lane() % QUAD_STEP; }
DEVICE int lane_in_quad() { return lane() / QUAD_STEP % 4; }
DEVICE int lane_of(int quad, int place) { return (quad / QUAD_STEP * 4 + place) * QUAD_STEP + quad % QUAD_STEP; }

template <class T>
DEVICE T across_quad(T x, int distance) { return __shfl_xor_sync(WARP, x, distance * QUAD_STEP); }

DEVICE float quad_max(float x) {
  x = fmaxf(x, across_quad(x, 1));
  return fmaxf(x, across_quad(x, 2));
}

DEVICE float quad_sum(float x) {
  x += across_quad(x, 1);
  return x + across_quad(x, 2);
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_tanh(float x) {
#if SM >= 75
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float widen(unsigned short half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

// NaN stays NaN.
DEVICE float at_most_zero(float x) {
#if SM >= 80
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#else
  return x > 0 ? 0 : x;
#endif
}

// Atomic additions that nothing waits for.
DEVICE void add_to(float* sum, float x) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(x)); }
DEVICE void add_to(Offset* sum, Offset x) { asm volatile("red.global.add.u64 [%0], %1;" ::"l"(sum), "l"(x)); }

DEVICE Pair pack_halves(float first, float second) {
  Pair pair;
#if SM >= 80
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 b, %1; cvt.rn.f16.f32 a, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair) : "f"(second), "f"(first));
#endif
  return pair;
}

DEVICE float2 unpack_halves(Pair pair) {
  float2 x;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(x.x), "=f"(x.y) : "r"(pair));
  return x;
}

// These three work in float16 with FLOAT16, and else in bfloat16.
DEVICE Pair pack(float first, float second) {
#if FLOAT16
  return pack_halves(first, second);
#elif SM >= 80
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
#else
  const auto rounded = [](float x) {
    const unsigned bits = __float_as_int(x);
    return x != x ? 0x7fff : bits + 0x7fff + (bits >> 16 & 1) >> 16;
  };
  return rounded(first) | rounded(second) << 16;
#endif
}

DEVICE float2 unpack(Pair pair) {
  return FLOAT16 ? unpack_halves(pair) : float2{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

DEVICE Pair subtract(Pair a, Pair b) {
#if FLOAT16 || SM >= 90
  asm("sub." ELEMENT "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  asm("{.reg .b32 m; mov.b32 m, 0xbf80bf80; fma.rn.bf16x2 %0, %1, m, %0;}" : "+r"(a) : "r"(b));
#endif
  return a;
}

// Neighbouring elements that are read together.
template <int COUNT>
struct alignas(COUNT * sizeof(Element) < 16 ? COUNT * sizeof(Element) : 16) Elements {
  unsigned words[COUNT * sizeof(Element) / 4];

  static DEVICE Elements at(const Element* first) { return *reinterpret_cast<const Elements*>(first); }

  static DEVICE Elements of(const float* x) {
    Elements found;
    UNROLL for (int i = 0; i < COUNT * int(sizeof(Element)) / 4; i++)
      found.words[i] = FLOAT32 ? __float_as_int(x[i]) : pack(x[2 * i], x[2 * i + 1]);
    return found;
  }

  DEVICE Pair pair(int i) const { return words[i]; }

  DEVICE float2 two(int i) const {
    if constexpr (sizeof(Element) == 2) return unpack(words[i]);
    else return {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
  }
};

DEVICE Elements<8> eight_at(const Element* first) { return Elements<8>::at(first); }

DEVICE float dot(Elements<8> a, Elements<8> b, float sum) {
  UNROLL for (int i = 0; i < 4; i++) {
    const float2 left = a.two(i), right = b.two(i);
    sum = fmaf(left.x, right.x, fmaf(left.y, right.y, sum));
  }
  return sum;
}

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class Shared, int BYTES = 227 * 1024>
DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= BYTES, "the tiles do not fit shared memory");
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}
