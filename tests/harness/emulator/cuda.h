// CUDA C++'s built-in names, and the PTX instructions that the kernels use, on machine.h.
//
// Copies spoil their target as early as the hardware could, and matrix products happen as late as it could make them.
#pragma once
#include <cmath>

#include "machine.h"

#undef INFINITY
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(blocks, ...)
#define threadIdx (*machine::self)
#define blockIdx (*machine::self->block)
#define gridDim (uint4{machine::grid})

struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct int2 { int x, y; };
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };

template <class To, class From>
To bits_as(From x) {
  To found;
  memcpy(&found, &x, sizeof found);
  return found;
}

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }
inline float __int_as_float(int x) { return bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline int __float_as_int(float x) { return bits_as<int>(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned order) {
  unsigned found = 0;
  for (int n = 0; n < 4; n++) found |= ((uint64_t(b) << 32 | a) >> 8 * (order >> 4 * n & 7) & 255) << 8 * n;
  return found;
}

inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
inline unsigned atomicAdd(unsigned* at, unsigned x) { return (*at += x) - x; }
inline void atomicOr(unsigned* at, unsigned x) { *at |= x; }
inline void __threadfence() {}
inline void __syncwarp() { machine::exchange(0); }
inline void __syncthreads() { machine::meet(blockIdx.all, blockIdx.threads.size()); }
inline unsigned __cvta_generic_to_shared(const void* at) { return (const char*)at - blockIdx.shared; }

template <class T> T __shfl_sync(unsigned, T x, int lane) { return bits_as<T>(machine::exchange(x)[lane % 32]); }
template <class T> T __shfl_xor_sync(unsigned, T x, int by) { return __shfl_sync(0, x, threadIdx.x % 32 ^ by); }
template <class T> T __shfl_up_sync(unsigned, T x, int by) { return __shfl_sync(0, x, max(0, int(threadIdx.x % 32) - by)); }

template <class T, class Combine>
T reduced(T x, Combine combine) {
  const uint64_t* all = machine::exchange(x);
  for (int lane = 0; lane < 32; lane++) x = combine(x, bits_as<T>(all[lane]));
  return x;
}

inline int __reduce_min_sync(unsigned, int x) { return reduced(x, min<int, int>); }
inline unsigned __ballot_sync(unsigned, bool x) { return reduced(unsigned(x) << threadIdx.x % 32, [](unsigned a, unsigned b) { return a | b; }); }
inline bool __any_sync(unsigned, bool x) { return __ballot_sync(0, x) != 0; }
inline bool __all_sync(unsigned, bool x) { return __ballot_sync(0, !x) == 0; }

namespace ptx {

// An address in a cluster has 1 + the block's rank in its top byte.
template <class T = char>
T* shared(unsigned address) {
  if ((address & 0xffffff) >= machine::SHARED_BYTES) machine::fail("an address beyond shared memory");
  return (T*)((address >> 24 ? blockIdx.cluster[(address >> 24) - 1] : blockIdx).shared + (address & 0xffffff));
}

inline float from_half(unsigned short x) { return bits_as<_Float16>(x); }
inline float real(unsigned short x, bool half = FLOAT16) { return half ? from_half(x) : bits_as<float>(unsigned(x) << 16); }

inline unsigned rounded(float x, bool half) {
  const unsigned bits = bits_as<unsigned>(x);
  return half ? bits_as<unsigned short>(_Float16(x)) : x != x ? 0x7fff : bits + 0x7fff + (bits >> 16 & 1) >> 16;
}

template <class... T> void nothing(T&&...) {}
inline void exp2(float& x) { x = x < -126 ? 0 : exp2f(x); }
inline void tanh(float& x) { x = tanhf(x); }
inline void reciprocal(float& x) { x = 1 / x; }
inline void sqrt(float& x) { x = sqrtf(x); }
inline void at_most_zero(float& x) { x = x > 0 ? 0 : x; }
inline void widen(float& x, unsigned short half) { x = from_half(half); }
template <bool HALF> void pack(unsigned& pair, float second, float first) { pair = rounded(first, HALF) | rounded(second, HALF) << 16; }
inline void unpack(float& first, float& second, unsigned pair) { first = from_half(pair), second = from_half(pair >> 16); }
inline void subtract(unsigned& a, unsigned b) { pack<FLOAT16>(a, real(a >> 16) - real(b >> 16), real(a) - real(b)); }
inline void elect(unsigned& chosen) { chosen = threadIdx.x % 32 == 0; }
template <class T> void add(T* sum, decltype(+*sum) x) { *sum += x; }
inline void add(float* sums, float x, float y, float z, float w) { sums[0] += x, sums[1] += y, sums[2] += z, sums[3] += w; }
inline void multiply_halves(unsigned& a, unsigned b) { pack<true>(a, from_half(a >> 16) * from_half(b >> 16), from_half(a) * from_half(b)); }
inline float from_e4m3(unsigned char x) { return x % 128 == 127 ? NAN : 256 * from_half(x / 128 << 15 | x % 128 << 7); }

inline unsigned to_e4m3(float x) {
  if (x != x) return 127;
  const float size = fminf(fabsf(x), 448), step = ldexpf(1, max(-6, ilogbf(size)) - 3);
  return (x < 0) << 7 | rounded(rintf(size / step) * step / 256, true) >> 7;
}

inline void four_floats(unsigned& word, float a, float b, float c, float d) { word = to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | to_e4m3(d) << 24; }
inline void store(unsigned* to, unsigned x) { *to = x; }
inline void count(unsigned* counter) { ++*counter, machine::events++; }
inline void load_acquire(unsigned& x, const unsigned* from) { machine::yield(), x = *from; }
inline void map_address(unsigned& found, unsigned address, int rank) { found = address | rank + 1 << 24; }
inline void named_sync(int name) { machine::meet(blockIdx.named[name], 256); }
inline void warpgroup_sync(int name) { machine::meet(blockIdx.named[name], 128); }
inline void named_arrive(int name) { machine::meet(blockIdx.named[name], 256, false); }
inline void cluster_sync() { machine::meet(blockIdx.cluster->in_cluster, machine::cluster_size * blockIdx.threads.size()); }

// Barriers

struct Barrier {
  int bytes;
  unsigned expected : 15, pending : 15, phase : 1;
};

inline void change(unsigned address, int arrivals, int bytes) {
  Barrier& barrier = *shared<Barrier>(address);
  if (arrivals > barrier.pending) machine::fail("too many arrivals at a barrier");
  barrier.bytes += bytes, barrier.pending -= arrivals, machine::events++;
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.expected, barrier.phase ^= 1;
}

inline void init(unsigned address, unsigned arrivals) { *shared<Barrier>(address) = {0, arrivals, arrivals, 0}; }
inline void arrive(unsigned address) { change(address, 1, 0); }
inline void expect(unsigned address, int bytes) { change(address, 1, bytes); }

inline void try_wait(unsigned& ended, unsigned address, unsigned parity) {
  if (!(ended = shared<Barrier>(address)->phase != parity)) machine::yield();
}

// Copies

inline unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

struct TensorMap {
  uint64_t address, columns, heads, head_stride, box_heads, rows, strides[3], box_rows;
};

inline void copy_folded_box(unsigned to, const void* map, unsigned barrier, int column, int head, int row, int low, int high) {
  const TensorMap& from = *(const TensorMap*)map;
  for (uint64_t i = 0; i < from.box_rows * from.box_heads; i++) {
    const uint64_t own_row = row + i / from.box_heads, own_head = head + i % from.box_heads;
    uint64_t line = from.address + own_head * from.head_stride;
    line += own_row * from.strides[0] + low * from.strides[1] + high * from.strides[2];
    for (unsigned j = 0; j < 64; j += 8) {
      char* own = shared(swizzled(to + 128 * i + 2 * j));
      if (own_row < from.rows && own_head < from.heads && column + j < from.columns) memcpy(own, (char*)line + 2 * (column + j), 16);
      else memset(own, 0, 16);
    }
  }
  change(barrier, 0, -128 * from.box_rows * from.box_heads);
}

inline void copy_box(unsigned to, const void* map, unsigned barrier, int column, int row, int low, int high, int) {
  copy_folded_box(to, map, barrier, column, 0, row, low, high);
}

inline void copy_box_to_both(unsigned to, const void* map, unsigned barrier, int column, int row, int low, int high, int) {
  for (unsigned rank : {1 << 24, 2 << 24}) copy_box(to | rank, map, barrier | rank, column, row, low, high, 0);
}

inline void copy_bytes(unsigned to, const void* from, int bytes, unsigned barrier) {
  memcpy(shared(to), from, bytes);
  change(barrier, 0, -bytes);
}

inline void copy_to_block(unsigned to, unsigned from, unsigned barrier, int bytes) {
  expect(barrier, bytes);
  copy_bytes(to, shared(from), bytes, barrier);
}

inline void copy_run(unsigned to, const void* from, int bytes) {
  threadIdx.runs.push_back({shared(to)});
  memcpy(threadIdx.runs.back().bytes, from, bytes);
  memset(shared(to), 0xff, 16);
}

inline void await_runs() {
  for (const machine::Run& run : threadIdx.runs) memcpy(run.to, run.bytes, 16);
  threadIdx.runs.clear();
}

inline void arrive_after_runs(unsigned address) { await_runs(), arrive(address); }
inline void copy_word(unsigned to, const float* from, int bytes) { *shared<float>(to) = bytes ? *from : 0; }
inline void send(void* to, unsigned from, int bytes) { memcpy(to, shared(from), bytes); }

inline void send_sum(void* to, unsigned from, int bytes) {
  for (int i = 0; i < bytes / 4; i++) ((float*)to)[i] += shared<float>(from)[i];
}

// Matrices

inline unsigned* own_word(const uint64_t* rows, int matrix) {
  return shared<unsigned>(rows[8 * matrix + threadIdx.x % 32 / 4]) + threadIdx.x % 4;
}

inline void load_matrices(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned address) {
  const uint64_t* rows = machine::exchange(address);
  a = *own_word(rows, 0), b = *own_word(rows, 1), c = *own_word(rows, 2), d = *own_word(rows, 3);
}

inline void load_transposed(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned address) {
  const uint64_t* rows = machine::exchange(address) + threadIdx.x % 4 * 2;
  for (unsigned* to : {&a, &b, &c, &d}) {
    *to = shared<unsigned short>(rows[0])[threadIdx.x % 32 / 4] | shared<unsigned short>(rows[1])[threadIdx.x % 32 / 4] << 16;
    rows += 8;
  }
}

template <bool TRANSPOSED>
void load_two(unsigned& a, unsigned& b, unsigned address) {
  unsigned unused;
  (TRANSPOSED ? load_transposed : load_matrices)(a, b, unused, unused, address);
}

inline void store_matrices(unsigned address, unsigned a, unsigned b, unsigned c, unsigned d) {
  const uint64_t* rows = machine::exchange(address);
  *own_word(rows, 0) = a, *own_word(rows, 1) = b, *own_word(rows, 2) = c, *own_word(rows, 3) = d;
}

inline void transpose(unsigned& pair) {
  const uint64_t* all = machine::exchange(pair);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto at = [&](int i, int j) { return unsigned(all[4 * i + j / 2] >> 16 * (j % 2)) & 0xffff; };
  pair = at(column, row) | at(column + 1, row) << 16;
}

// A lane's operands of mma.sync, and its results.
struct Lane {
  float* sums[8];
  unsigned a[4], b[2];
};

// The last lane to arrive calls `all` with those of the warp.
template <class All>
void with_warp(Lane own, All all) {
  machine::Warp& warp = blockIdx.warps[threadIdx.x / 32];
  uint64_t* lanes = warp.values[warp.meeting.round % 2];
  lanes[threadIdx.x % 32] = uint64_t(&own);
  machine::meet(warp.meeting, 32, true, [&] { all((const Lane**)lanes); });
}

inline void multiply_warp(const Lane** lanes, int terms, bool half) {
  float a[16][16], b[8][16];
  for (int k = 0; k < terms; k++)
    for (int i = 0; i < 16; i++) {
      const Lane& lane = *lanes[i % 8 * 4 + k % 8 / 2];
      a[i][k] = real(lane.a[k / 8 * 2 + i / 8] >> 16 * (k % 2), half);
      if (i < 8) b[i][k] = real(lane.b[k / 8] >> 16 * (k % 2), half);
    }
  for (int n = 0; n < 128; n++) {
    const int lane = n / 4, e = n % 4;
    double sum = *lanes[lane]->sums[e];
    for (int k = 0; k < terms; k++) sum += a[lane / 4 + e / 2 * 8][k] * b[lane % 4 * 2 + e % 2][k];
    *lanes[lane]->sums[e] = sum;
  }
}

template <bool HALF>
void multiply_16(float& w, float& x, float& y, float& z, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  with_warp({{&w, &x, &y, &z}, {a0, a1, a2, a3}, {b0, b1}}, [](const Lane** lanes) { multiply_warp(lanes, 16, HALF); });
}

inline void multiply_8(float& w, float& x, float& y, float& z, unsigned a0, unsigned a1, unsigned b) {
  with_warp({{&w, &x, &y, &z}, {a0, a1}, {b}}, [](const Lane** lanes) { multiply_warp(lanes, 8, true); });
}

// A flag is set where a lane holds one term for four rows or columns, and not four terms for one.
template <bool A_ACROSS, bool B_ACROSS>
void multiply_4(float& s, float& t, float& u, float& v, float& w, float& x, float& y, float& z, unsigned a0, unsigned a1, unsigned b0, unsigned b1) {
  with_warp({{&s, &t, &u, &v, &w, &x, &y, &z}, {a0, a1}, {b0, b1}}, [](const Lane** lanes) {
    for (int n = 0; n < 256; n++) {
      const int lane = n / 8, e = n % 8, row = (lane & 1) + (e & 2) + lane / 16 * 4, column = (e & 5) + (lane & 2);
      const auto operand = [&](bool is_a, bool across, int i, int k) {
        const Lane& holder = *lanes[(lane & 12) + i / 4 * 16 + (across ? k : i % 4)];
        const int place = across ? i % 4 : k;
        return from_half((is_a ? holder.a : holder.b)[place / 2] >> 16 * (place % 2));
      };
      double sum = *lanes[lane]->sums[e];
      for (int k = 0; k < 4; k++) sum += operand(true, A_ACROSS, row, k) * operand(false, B_ACROSS, column, k);
      *lanes[lane]->sums[e] = sum;
    }
  });
}

// Element (i, k) of the operand that a descriptor names, where k is summed over.
inline unsigned short operand(uint64_t descriptor, bool transposed, int i, int k) {
  const unsigned start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const unsigned stride = (descriptor >> 32 & 0x3fff) << 4;
  unsigned at = start + i / 8 * stride + k / 8 * leading + (transposed ? k % 8 * 16 + i % 8 * 2 : i % 8 * 16 + k % 8 * 2);
  if (descriptor >> 62 && transposed) at = swizzled(start + i / 64 * leading + k / 8 * stride + k % 8 * 128 + i % 64 * 2);
  else if (descriptor >> 62) at = swizzled(start + i / 8 * stride + i % 8 * 128 + k * 2);
  return *shared<unsigned short>(at);
}

inline void multiply(machine::Thread* threads, size_t n) {
  const machine::Product& first = threads[0].products[n];
  const int terms = first.operands == first.HALVES ? 16 : 32;
  static float a[64][32], b[256][32];
  const auto put = [&](float* row, int k, unsigned short bits) {
    if (first.operands == first.HALVES) row[k] = real(bits);
    for (int byte = 0; byte < 2 && terms == 32; byte++)
      row[2 * k + byte] = first.operands == first.INT8 ? int8_t(bits >> 8 * byte) : from_e4m3(bits >> 8 * byte);
  };
  for (int k = 0; k < 16; k++) {
    for (int j = 0; j < first.columns; j++) put(b[j], k, operand(first.b, first.b_transposed, j, k));
    for (int i = 0; i < 64; i++) {
      const uint32_t* own = threads[i / 16 * 32 + i % 8 * 4 + k % 8 / 2].products[n].registers;
      put(a[i], k, first.a ? operand(first.a, first.a_transposed, i, k) : own[k / 8 * 2 + i / 8 % 2] >> 16 * (k % 2));
    }
  }
  for (int t = 0; t < 128; t++) {
    float* sums = threads[t].products[n].sums;
    for (int e = 0; e < first.columns / 2; e++) {
      const float *row = a[t / 32 * 16 + t % 32 / 4 + e / 2 % 2 * 8], *column = b[e / 4 * 8 + t % 4 * 2 + e % 2];
      float parts[4] = {};
      for (int k = 0; k < terms; k += 4)
        for (int j = 0; j < 4; j++) parts[j] += row[k + j] * column[k + j];
      const float sum = parts[0] + parts[1] + parts[2] + parts[3];
      if (first.operands == first.INT8) ((int*)sums)[e] = (first.adds ? ((int*)sums)[e] : 0) + int(sum);
      else sums[e] = (first.adds ? sums[e] : 0) + sum;
    }
  }
}

inline void commit_products() { threadIdx.groups++; }

inline void await_products(unsigned running) {
  machine::meet(blockIdx.warpgroups[threadIdx.x / 128], 128, true, [&] {
    machine::Thread* threads = &blockIdx.threads[threadIdx.x / 128 * 128];
    size_t done = 0;
    while (done < threadIdx.products.size() && threadIdx.products[done].group + running < threadIdx.groups) multiply(threads, done++);
    for (int t = 0; t < 128; t++) threads[t].products.erase(threads[t].products.begin(), threads[t].products.begin() + done);
  });
}

}  // namespace ptx

// In place of wgmma.cuh.
template <int N>
struct Wgmma {
  template <class T>
  static uint64_t described(T x, int k) { return uint64_t(unsigned(T::HIGH)) << 32 | x.base + T::low(k); }

  template <class A, class B>
  static void issue(float* d, A a, B b, int k, int add) {
    threadIdx.products.push_back({d, N, add, A::TRANSPOSED, B::TRANSPOSED, described(a, k), described(b, k), {}, threadIdx.groups});
  }

  template <class B>
  static void issue_from_registers(float* d, const unsigned* a, B b, int k, int add) {
    a += 4 * k;
    threadIdx.products.push_back({d, N, add, 0, B::TRANSPOSED, 0, described(b, k), {a[0], a[1], a[2], a[3]}, threadIdx.groups});
  }
};

template <int N, class A, class B>
void issue_int8(int (&d)[N], A a, B b, int k) {
  Wgmma<2 * N>::issue((float*)d, a, b, k, k);
  threadIdx.products.back().operands = machine::Product::INT8;
}

template <int N, class B>
void issue_e4m3(float (&d)[N], const unsigned* a, B b, int k) {
  Wgmma<2 * N>::issue_from_registers(d, a, b, k, k);
  threadIdx.products.back().operands = machine::Product::E4M3;
}
