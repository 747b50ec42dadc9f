// The forward pass with eight-bit products, at head dims 64 and 128.
//
// A thread block takes 128 queries. Where all of them see a whole block of keys, it reads that as rounded.cuh has it:
// Q K' is then a product of int8, and P V one of e4m3. The edges of the band, EDGE keys at a time, keep their 16 bits.
// So no scale is shared with a key that the query does not see. Nor does a row ever depend on another.
//
// Tensor cores keep few bits in a sum of e4m3, so each P V starts from zero and is added to O in float32. That leaves
// no registers to run ahead: one warpgroup's exponentials overlap the products of the other.
//
// In one more warpgroup, warp 0 schedules, warp 1 loads, and warps 2 and 3 write the rows that no tile covers.
#include "forward_plain.cuh"
#include "rounded.cuh"

constexpr int BLOCK_Q = 128, EDGE = 128, STAGES = 2;
constexpr int LEAD = 1;  // blocks before a tile's end at which the next is asked for

struct ForwardEight {
  Rounded rounded;
  Forward plain;
};

template <class Narrow>
union Slot {
  Tile<EDGE, DIM> edge;
  Narrow rounded;
};

using RoundedQueries = BlockTile<64, DIM / 2>;

struct Shared {
  Ring<Tile<BLOCK_Q, DIM>, 2> q;
  Ring<Slot<RoundedKeys>, STAGES> k;
  Ring<Slot<RoundedValues>, STAGES> v;
  RoundedQueries rounded_q[2];  // one for each warpgroup
  Gate<2> q_gate;
  Gate<STAGES> k_gate, v_gate;
  float offsets[2][256];
  Queue<Work> queue;
};

// What a tile streams: first its edges, and then the rounded blocks.
struct Stream {
  Range whole;  // in blocks
  int first_edge, edges;

  DEVICE Stream(const Band& band, int row) {
    const Range seen = band.blocks_seen(row, BLOCK_Q, EDGE);
    whole.start = ceil_div(max(0, min(row + BLOCK_Q, band.rows) - 1 + band.low), BLOCK_KV);
    whole.stop = max(whole.start, min(band.columns, row + band.high + 1) / BLOCK_KV);
    first_edge = seen.start;
    edges = seen.stop - seen.start - blocks() * (BLOCK_KV / EDGE);
  }

  DEVICE int blocks() const { return whole.stop - whole.start; }

  DEVICE int column_of_edge(int n) const {
    const int column = (first_edge + n) * EDGE;
    return column < whole.start * BLOCK_KV ? column : column + blocks() * BLOCK_KV;
  }
};

// The online softmax of a thread's two rows, in powers of two. O and the sums count in multiples of 2^unit, and each
// block sets its own unit, so that its weights fill the range of e4m3 however small they are beside earlier ones.
struct Weights {
  static constexpr float TOP = 8, DEPTH = 24;  // a block's largest weight is 2^TOP, unless it is 2^DEPTH below `highest`
  float unit[2] = {-LARGEST, -LARGEST}, highest[2] = {-LARGEST, -LARGEST}, sum[2] = {0, 0};
  float factor[2];  // for what was summed before

  DEVICE void change_unit(int half, float wanted, float depth) {
    highest[half] = fmaxf(highest[half], wanted);
    const float next = fmaxf(wanted, highest[half] - depth);
    factor[half] = fast_exp2(unit[half] - next);
    unit[half] = next;
    sum[half] *= factor[half];
  }

  template <int N>
  DEVICE void of_edge(float (&s)[N], float unit_log2) {
    float top[2] = {-INFINITY, -INFINITY};
    UNROLL for (int i = 0; i < N; i++) top[half_of(i)] = fmaxf(top[half_of(i)], s[i] = __fmul_rn(s[i], unit_log2));
    UNROLL for (int half = 0; half < 2; half++) change_unit(half, quad_max(top[half]), 0);
    UNROLL for (int i = 0; i < N; i++) sum[half_of(i)] += s[i] = fast_exp2(s[i] - unit[half_of(i)]);
  }

  // A score is s * slope + base. Returns what to add to s * slope for the log of a weight, which takes V's scale too.
  template <int N>
  DEVICE float2 offsets(const int (&s)[N], const float (&slope)[2], const float (&base)[2], float v_scale) {
    int top[4] = {s[0], s[1], s[2], s[3]};
    UNROLL for (int i = 4; i < N; i++) top[i % 4] = max(top[i % 4], s[i]);
    const auto offset = [&](int half) {
      const float largest = quad_max(max(top[2 * half], top[2 * half + 1])) * slope[half];
      const float wanted = largest + base[half] + (__log2f(v_scale) - TOP);
      change_unit(half, wanted, DEPTH);
      return wanted - unit[half] + TOP - largest;
    };
    return {offset(0), offset(1)};
  }

  template <int N>
  DEVICE void of_block(unsigned (&p)[N / 4], const int (&s)[N], const float (&slope)[2], const float (&offset)[2], float v_scale) {
    float own[4] = {};
    UNROLL for (int word = 0; word < N / 4; word++) {
      float x[4];
      UNROLL for (int n = 0; n < 4; n++) {
        const int i = place_in_accumulator(word, n);
        own[i % 4] += x[n] = fast_exp2(fmaf(s[i], slope[word % 2], offset[word % 2]));
      }
      p[word] = four_floats([&](int n) { return x[n]; });
    }
    UNROLL for (int half = 0; half < 2; half++) sum[half] += (own[2 * half] + own[2 * half + 1]) * fast_reciprocal(v_scale);
  }

  // Of byte n of a word of a left operand: see `element_of`.
  static constexpr int place_in_accumulator(int word, int n) { return word / 2 * 8 + word % 2 * 2 + n / 2 * 4 + n % 2; }
};

// Rounds a warpgroup's queries to int8, and keeps the scales of a thread's rows.
struct Queries {
  float scale[2], with_centre[2];  // in powers of two

  DEVICE Queries(RoundedQueries& to, const Tile<BLOCK_Q, DIM>& tile, int row, const Pair* centre, const Scores& scores) {
    Pair pairs[DIM / 4];
    tile.read(pairs, row);
    float x[DIM / 2], largest[2] = {LEAST_SCALE, LEAST_SCALE}, product[2] = {0, 0};
    UNROLL for (int i = 0; i < DIM / 2; i += 2) {
      const float2 own = unpack(pairs[i / 2]), common = unpack(centre ? __ldg(centre + column_of(i) / 2 + lane_in_quad()) : 0);
      x[i] = score_of(scores.given, {}, own.x), x[i + 1] = score_of(scores.given, {}, own.y);  // a scale's sign
      largest[half_of(i)] = fmaxf(largest[half_of(i)], fmaxf(fabsf(x[i]), fabsf(x[i + 1])));
      product[half_of(i)] += x[i] * common.x + x[i + 1] * common.y;
    }
    float inverse[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float step = quad_max(largest[half]) * (1 / LARGEST_INTEGER);
      inverse[half] = fast_reciprocal(step);
      scale[half] = step * scores.unit_log2;
      with_centre[half] = quad_sum(product[half]) * scores.unit_log2;
    }
    unsigned words[DIM / 8];
    UNROLL for (int word = 0; word < DIM / 8; word++)
      words[word] = four_integers([&](int n) { return x[Weights::place_in_accumulator(word, n)] * inverse[word % 2]; });
    to.write(words);
    publish_shared();
    sync_warpgroup();
  }
};

// Run by one thread.
DEVICE void load(const Forward& call, const Rounded& rounded, Shared& shared) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work work = shared.queue.take(number);
    if (work.blocks == 0) return;
    const Stream stream(work.sequence.band, work.row);
    if (stream.blocks() <= LEAD) shared.queue.ask();
    fill(shared.q[number], shared.q_gate, number, call.queries(work), work.row);
    NO_UNROLL for (int n = 0; n < stream.edges; n++, use++) {
      fill(shared.k[use].edge, shared.k_gate, use, call.keys(call.k, work), stream.column_of_edge(n));
      fill(shared.v[use].edge, shared.v_gate, use, call.keys(call.v, work), stream.column_of_edge(n));
    }
    const int first = rounded.first_block(call.layout, work.sequence.number, work.head / call.layout.group);
    NO_UNROLL for (int block = first + stream.whole.stop - 1; block >= first + stream.whole.start; block--, use++) {
      if (block == first + stream.whole.start + LEAD) shared.queue.ask();
      load_bytes(shared.k[use].rounded, rounded.keys + block, shared.k_gate.await_empty(use).expect(sizeof(RoundedKeys)));
      load_bytes(shared.v[use].rounded, rounded.values + block, shared.v_gate.await_empty(use).expect(sizeof(RoundedValues)));
    }
  }
}

DEVICE void compute(const Forward& call, const Rounded& rounded, Shared& shared, int group) {
  const Turns<2, true> turns(group);
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    if (uniform(work.blocks) == 0) return;
    const int row = work.row + 64 * group, kv_head = work.head / call.layout.group;
    const Stream stream(work.sequence.band, work.row);
    const int edges = uniform(stream.edges), blocks = uniform(stream.blocks());
    float out[DIM / 2];
    Weights weights;
    clear(out);
    shared.q_gate.await_full(number);

    // The edges
    NO_UNROLL for (int n = 0; n < edges; n++, use++) {
      float s[EDGE / 2];
      Pair p[EDGE / 4];
      shared.k_gate.await_full(use);
      start_product<DIM / 16>(s, shared.q[number].by_columns(64 * group), shared.k[use].edge.by_columns(), false);
      await_products<0>(s);
      shared.k_gate.release(use);
      call.scores.change(s, Place<false>{work.sequence, work.head, row});
      hide(s, work.sequence.band, row, stream.column_of_edge(n));
      weights.of_edge(s, call.scores.unit_log2);
      pack(p, s);
      scale_rows(out, weights.factor);
      pin(out);
      shared.v_gate.await_full(use);
      start_product(out, p, shared.v[use].edge.by_rows(), true);
      await_products<0>(out);
      shared.v_gate.release(use);
    }

    // The rounded blocks
    const Pair* centre = blocks ? rounded.centres.of(call.layout, work.sequence.number, kv_head) : nullptr;
    const Queries q(shared.rounded_q[group], shared.q[number], 64 * group, centre, call.scores);
    shared.q_gate.release_own(number);
    const float2* scales = rounded.scales + rounded.first_block(call.layout, work.sequence.number, kv_head) + stream.whole.start;
    NO_UNROLL for (int left = blocks - 1; left >= 0; left--, use++) {
      int s[BLOCK_KV / 2];
      unsigned p[BLOCK_KV / 8];
      float part[DIM / 2];
      const float2 scale = __ldg(scales + left);
      shared.k_gate.await_full(use);
      start_int8_product<DIM / 32>(s, shared.rounded_q[group].by_columns(), shared.k[use].rounded.by_columns());
      await_products<0>(s);
      shared.k_gate.release(use);
      const float slope[2] = {q.scale[0] * scale.x, q.scale[1] * scale.x};
      const float2 offsets = weights.offsets(s, slope, q.with_centre, scale.y);

      // Warpgroups take turns at the exponentials. ptxas would start those early, were their offsets in registers.
      volatile float *first = shared.offsets[0] + threadIdx.x - 128, *second = first + 256;
      *first = offsets.x, *second = offsets.y;
      turns.take();
      weights.of_block(p, s, slope, {*first, *second}, scale.y);
      pin(p);
      shared.v_gate.await_full(use);
      turns.pass();
      start_e4m3_product(part, p, shared.v[use].rounded.by_columns());
      await_products<0>(part);
      shared.v_gate.release(use);
      UNROLL for (int i = 0; i < DIM / 2; i++) out[i] = fmaf(out[i], weights.factor[half_of(i)], part[i]);
    }

    OnlineSoftmax softmax;
    UNROLL for (int half = 0; half < 2; half++) {
      softmax.row_max[half] = __fdividef(weights.unit[half], call.scores.unit_log2);
      softmax.row_sum[half] = weights.sum[half];
    }
    call.finish(softmax, work, row);
    call.store(out, softmax.factor, work, row);
    shared.queue.release(number);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) forward_eight(const __grid_constant__ ForwardEight call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.q_gate.init(256);
    shared.k_gate.init(2);
    shared.v_gate.init(2);
    shared.queue.init(256 + 1);
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) call.plain.hand_out_tiles<BLOCK_Q, EDGE>(shared.queue);
    else if (warp > 1) call.plain.fill_idle_rows(warp - 2, 2);
    else if (elected()) load(call.plain, call.rounded, shared);
  } else {
    grow_registers<232>();
    compute(call.plain, call.rounded, shared, warp / 4 - 1);
  }
}
