// Scalar and warp-level instructions. NVRTC gets no CUDA headers, so 16-bit floats are held as integers.
// Attention kernels are compiled with FLOAT16 (else bfloat16), DIM and VALUE_DIM (multiples of 8) and DROPOUT.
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

using Element = unsigned short;
using Pair = unsigned;  // two elements, the first in the low half
using Offset = long long;

constexpr float LOG2E = 1.4426950408889634f, LARGEST = 3.40282347e38f;
constexpr unsigned WARP = 0xffffffff;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
DEVICE int clamp(int x, int low, int high) { return min(max(x, low), high); }

DEVICE int lane() { return threadIdx.x % 32; }

// Tells the compiler that a warp's lanes agree, so that what follows from the value stays in uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(WARP, x, 0); }

// The sum of x over this lane and those below it.
DEVICE int running_sum(int x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(WARP, x, distance);
    if (lane() >= distance) x += below;
  }
  return x;
}

// A quad is the four lanes that share a row of an accumulator.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(WARP, x, 1));
  return fmaxf(x, __shfl_xor_sync(WARP, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(WARP, x, 1);
  return x + __shfl_xor_sync(WARP, x, 2);
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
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

// Atomic additions that nothing waits for.
DEVICE void add_to(float* sum, float x) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(x)); }
DEVICE void add_to(Offset* sum, Offset x) { asm volatile("red.global.add.u64 [%0], %1;" ::"l"(sum), "l"(x)); }

DEVICE Pair pack(float first, float second) {
  Pair pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE float2 unpack(Pair pair) {
#if FLOAT16
  float2 x;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(x.x), "=f"(x.y) : "r"(pair));
  return x;
#else
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
#endif
}

DEVICE Pair subtract(Pair a, Pair b) {
  asm("sub." ELEMENT "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class Shared>
DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= 227 * 1024, "the tiles do not fit shared memory");
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}
