// Rounds K and V to eight bits: see rounded.cuh. A thread block takes one block of either.
#include "rounded.cuh"

struct Round {
  Strided k, v;
  Layout layout;
  Rounded rounded;
};

constexpr int THREADS = BLOCK_KV * DIM / 64;

struct Shared {
  Pair centre[DIM / 2];
  int largest[THREADS / 32];
};

// Divides the block's numbers by a scale that brings the largest to `top`, and returns that. A NaN gives NaN.
DEVICE float rescale(float (&x)[4][16], float top, Shared& shared) {
  int bits = __float_as_int(top * LEAST_SCALE);
  UNROLL for (auto& run : x)
    UNROLL for (float own : run) bits = max(bits, __float_as_int(own) & 0x7fffffff);
  bits = -__reduce_min_sync(WARP, -bits);
  if (lane() == 0) shared.largest[threadIdx.x / 32] = bits;
  __syncthreads();
  UNROLL for (int other : shared.largest) bits = max(bits, other);
  const float scale = __int_as_float(bits) * (1 / top), inverse = fast_reciprocal(scale);
  UNROLL for (auto& run : x)
    UNROLL for (float& own : run) own *= inverse;
  return scale;
}

template <class Word>
DEVICE void store_run(Element (&to)[8], Word word) {
  *reinterpret_cast<uint4*>(to) = {word(0), word(1), word(2), word(3)};
}

// A thread takes 16 columns of four keys.
DEVICE float round_keys(RoundedKeys& to, const Element* first, Offset stride, Shared& shared) {
  const int run = threadIdx.x % (DIM / 16), key = threadIdx.x / (DIM / 16);
  Elements<16> found[4];
  UNROLL for (int n = 0; n < 4; n++) found[n] = Elements<16>::at(first + (key + n * BLOCK_KV / 4) * stride + 16 * run);
  __syncthreads();
  float x[4][16];
  UNROLL for (int i = 0; i < 8; i++) {
    const float2 centre = unpack(shared.centre[8 * run + i]);
    UNROLL for (int n = 0; n < 4; n++) x[n][2 * i] = found[n].two(i).x - centre.x, x[n][2 * i + 1] = found[n].two(i).y - centre.y;
  }
  const float scale = rescale(x, LARGEST_INTEGER, shared);
  UNROLL for (int n = 0; n < 4; n++)
    store_run(to.blocks[run][key + n * BLOCK_KV / 4], [&](int t) { return four_integers([&](int i) { return x[n][element_of(t, i)]; }); });
  return scale;
}

// A thread takes four columns of 16 keys.
DEVICE float round_values(RoundedValues& to, const Element* first, Offset stride, Shared& shared) {
  const int column = threadIdx.x % (DIM / 4) * 4, run = threadIdx.x / (DIM / 4);
  float x[4][16];
  UNROLL for (int i = 0; i < 16; i++) {
    const Elements<4> found = Elements<4>::at(first + (16 * run + i) * stride + column);
    UNROLL for (int n = 0; n < 4; n += 2) x[n][i] = found.two(n / 2).x, x[n + 1][i] = found.two(n / 2).y;
  }
  const float scale = rescale(x, LARGEST_FLOAT, shared);
  UNROLL for (int n = 0; n < 4; n++)
    store_run(to.blocks[run][column + n], [&](int t) { return four_floats([&](int i) { return x[n][element_of(t, i)]; }); });
  return scale;
}

extern "C" __global__ void __launch_bounds__(THREADS) round_blocks(const __grid_constant__ Round call) {
  Shared& shared = shared_memory<Shared>();
  const Layout& layout = call.layout;
  const Rounded& to = call.rounded;
  const int head = blockIdx.x / 2 % layout.kv.heads, slot = blockIdx.x / 2 / layout.kv.heads;
  const int number = layout.search(slot, [&](int n) { return to.first_slot(layout.kv, n); });
  const Sequence sequence = layout.sequence(number);
  const int own = slot - to.first_slot(layout.kv, number), block = head * to.slots + slot;
  if (own < 0 || own >= sequence.band.columns / BLOCK_KV) return;

  const Strided& from = blockIdx.x % 2 ? call.v : call.k;
  const Element* first = from.at(sequence.batch, sequence.kv_start, head);
  const Element* start = first + own * BLOCK_KV * from.token_stride;
  if (blockIdx.x % 2) {
    const float scale = round_values(to.values[block], start, from.token_stride, shared);
    if (threadIdx.x == 0) to.scales[block].y = scale;
    return;
  }
  if (threadIdx.x < DIM / 2) {
    // From keys that come before any query which uses the centre.
    const int known = clamp(sequence.band.high + 1, BLOCK_KV, sequence.band.columns);
    shared.centre[threadIdx.x] = Centres::estimate(first + 2 * threadIdx.x, from.token_stride, known);
    if (own == 0) to.centres.of(layout, number, head)[threadIdx.x] = shared.centre[threadIdx.x];
  }
  const float scale = round_keys(to.keys[block], start, from.token_stride, shared);
  if (threadIdx.x == 0) to.scales[block].x = scale;
}
