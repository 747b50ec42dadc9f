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

// The scale that brings the block's largest number to `top`. A NaN gives NaN.
template <int COUNT, int N>
DEVICE float scale_of(const Elements<COUNT> (&found)[N], float top, Shared& shared) {
  Pair sizes = 0;
  UNROLL for (const auto& run : found)
    UNROLL for (Pair pair : run.words) sizes = __vmaxu2(sizes, pair & 0x7fff7fff);
  int bits = -__reduce_min_sync(WARP, -int(max(sizes >> 16, sizes & 0xffff)));
  if (lane() == 0) shared.largest[threadIdx.x / 32] = bits;
  __syncthreads();
  UNROLL for (int other : shared.largest) bits = max(bits, other);
  const float scale = unpack(bits).x * (1 / top);
  return scale < LEAST_SCALE ? LEAST_SCALE : scale;
}

template <int COUNT>
DEVICE float element(const Elements<COUNT>& run, int i) { return i % 2 ? run.two(i / 2).y : run.two(i / 2).x; }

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
  UNROLL for (int i = 0; i < 8; i++)
    UNROLL for (auto& own : found) own.words[i] = subtract(own.words[i], shared.centre[8 * run + i]);
  const float scale = scale_of(found, LARGEST_INTEGER, shared), inverse = fast_reciprocal(scale);
  UNROLL for (int n = 0; n < 4; n++)
    store_run(to.blocks[run][key + n * BLOCK_KV / 4],
              [&](int t) { return four_integers([&](int i) { return element(found[n], element_of(t, i)) * inverse; }); });
  return scale;
}

// A thread takes four columns of 16 keys.
DEVICE float round_values(RoundedValues& to, const Element* first, Offset stride, Shared& shared) {
  const int column = threadIdx.x % (DIM / 4) * 4, run = threadIdx.x / (DIM / 4);
  Elements<4> found[16];
  UNROLL for (int i = 0; i < 16; i++) found[i] = Elements<4>::at(first + (16 * run + i) * stride + column);
  const float scale = scale_of(found, LARGEST_FLOAT, shared), inverse = fast_reciprocal(scale);
  UNROLL for (int n = 0; n < 4; n++)
    store_run(to.blocks[run][column + n],
              [&](int t) { return four_floats([&](int i) { return element(found[element_of(t, i)], n) * inverse; }); });
  return scale;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) round_blocks(const __grid_constant__ Round call) {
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
