// Multiplies a slab into the gradients: dQ = dS K, dK = dS' Q and dV = P' dO. See slab.cuh.
//
// A thread block takes CELL rows of one gradient, and a slice of up to SLICE columns. The weights go straight from scratch
// memory into registers. The other operand streams through two stages of shared memory, BLOCK tokens at a time.
#include "row_sums.cuh"
#include "slab.cuh"

static_assert(ROWS == CELL && TEAM == 1);

template <int WIDTH>
struct Slices {
  static constexpr int COUNT = ceil_div(WIDTH, SLICE), COLUMNS = round_up(ceil_div(WIDTH, COUNT), 16);
};

constexpr int KEY_TASKS = Slices<DIM>::COUNT + Slices<VALUE_DIM>::COUNT;

struct Shared {
  Tile<BLOCK, SLICE> room[2];
  Work work;
  bool continues, goes_on;  // a sum of dK or dV: from an earlier slab, and in a later one
};

// An 8 x 8 matrix, of which each lane has two neighbours in a row, as in an accumulator.
DEVICE float2 transposed(float2 x) {
  const int odd = quad() % 2;
  const float first = __shfl_sync(WARP, odd ? x.y : x.x, lane_of(thread_column() + odd, quad() / 2));
  const float second = __shfl_sync(WARP, odd ? x.x : x.y, lane_of(thread_column() + !odd, quad() / 2));
  return odd ? float2{second, first} : float2{first, second};
}

DEVICE Pair transposed(Pair x) {
  const auto from = [&](int parity) { return __shfl_sync(WARP, x, lane_of(thread_column() + parity, quad() / 2)); };
  return __byte_perm(from(0), from(1), quad() % 2 ? 0x7632 : 0x5410);
}

// As `Copy`, for a warp's weights.
template <bool OF_KEYS>
class WeightsCopy {
  Elements<8> held[STRIPS][BLOCK / 16];

 public:
  static constexpr int DOWN = 32 * (OF_KEYS ? CELL / 16 : 1), ACROSS = 32 * (OF_KEYS ? 1 : CELL / 16);

  // This lane's part of the warp's first square.
  static DEVICE const Elements<8>* first(const Weights& all) { return all[0][0] + team_row() / 16 * DOWN + lane(); }

  DEVICE void start(const Elements<8>* from) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int k = 0; k < BLOCK / 16; k++) held[strip][k] = from[strip * DOWN + k * ACROSS];
  }

  // As `accumulate` takes them.
  DEVICE void land(Products& to) const {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int i = 0; i < BLOCK / 4; i++) {
        const Elements<8>& square = held[strip][i / 4];
        const float2 x = OF_KEYS ? square.two(i % 4) : transposed(square.two(turned(i)));
        to[strip][2 * i] = x.x, to[strip][2 * i + 1] = x.y;
      }
  }

  DEVICE void land(Packed& to) const {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int i = 0; i < BLOCK / 4; i++)
        to[strip][i] = OF_KEYS ? held[strip][i / 4].words[i % 4] : transposed(held[strip][i / 4].words[turned(i)]);
  }

 private:
  static constexpr int turned(int i) { return i % 2 * 2 + i / 2 % 2; }
};

// What is left of a cell.
struct Step {
  const Element* operand;
  const Elements<8>* weights;
  int head, tokens;  // no tokens after the last cell
};

// Adds the tile's part of the slab to its sums, for the columns from `first` on.
template <bool OF_KEYS, int WIDTH>
DEVICE void multiply_slab(Sums<Slices<WIDTH>::COLUMNS>& sums, RowSums& row_sums, const SlabBackward& call, Shared& shared,
                          bool of_dv, const Strided& operand, int first) {
  constexpr int COLUMNS = Slices<WIDTH>::COLUMNS;
  auto* const tiles = reinterpret_cast<Tile<BLOCK, COLUMNS>*>(shared.room);
  const Layout& layout = call.layout;
  const Work& work = shared.work;
  const Sequence& sequence = work.sequence;
  const int first_head = OF_KEYS ? work.head * layout.group : work.head;
  const int last_head = OF_KEYS ? first_head + layout.group - 1 : work.head;

  Scan<OF_KEYS, CELL> scan(work);
  const auto next_cell = [&](int head) {
    Block block;
    NO_UNROLL while (!(block = scan.next(layout, call.mask, work, head, 1)).exists()) {
      if (head++ == last_head) return Step{};
      scan = work;
    }
    const Tokens tokens = OF_KEYS ? sequence.queries(head) : layout.keys(sequence, head / layout.group);
    const int slot = layout.first_slot(sequence.number, CELL) + (OF_KEYS ? block.column : work.row) / CELL;
    const Cell& cell = call.slab.cell(layout, head, slot, OF_KEYS ? work.row : block.column);
    return Step{rows_of(operand, tokens, block.column).first + first, WeightsCopy<OF_KEYS>::first(of_dv ? cell.p : cell.ds),
                head, min(CELL, tokens.length - block.column)};
  };
  Copy<BLOCK, COLUMNS> copy;
  WeightsCopy<OF_KEYS> weights;
  const auto start = [&](const Step& step, int stage) {
    const int width = WIDTH % COLUMNS ? WIDTH - first : COLUMNS;
    copy.start(tiles[stage], Spaced{step.operand, operand.token_stride}, step.tokens, width);
    weights.start(step.weights);
  };

  Step step = next_cell(first_head);
  if (step.tokens > 0) start(step, 0);
  NO_UNROLL for (int stage = 0; step.tokens > 0; stage ^= 1) {
    Rounded x;
    weights.land(x);
    copy.land(tiles[stage]);
    await_tiles();
    step.operand += BLOCK * operand.token_stride;
    step.weights += BLOCK / 16 * weights.ACROSS;
    step.tokens -= BLOCK;
    if (step.tokens <= 0) step = next_cell(step.head);
    if (step.tokens > 0) start(step, stage ^ 1);
    if (!OF_KEYS) row_sums.add(x);
    accumulate(sums, x, tiles[stage]);
  }
}

DEVICE void make_dq(const SlabBackward& call, Shared& shared, int task) {
  const Layout& layout = call.layout;
  const int tile = task / Slices<DIM>::COUNT, heads = call.slab.kv_heads * layout.group;
  if (threadIdx.x < 32) {
    const int slot = call.slab.first_slot + call.slab.slots - 1 - tile / heads;
    const Work found = Slab::queries_of(layout, slot, call.slab.first_head * layout.group + tile % heads);
    if (lane() == 0) shared.work = found;
  }
  __syncthreads();
  const Work& work = shared.work;
  if (work.blocks == 0) return;

  constexpr int COLUMNS = Slices<DIM>::COLUMNS;
  const int first = task % Slices<DIM>::COUNT * COLUMNS;
  Sums<COLUMNS> dq = {};
  RowSums row_sums;
  multiply_slab<false, DIM>(dq, row_sums, call, shared, false, call.k, first);
  if (call.centres.data)
    row_sums.centre<COLUMNS>(dq, call.centres.of(layout, work.sequence.number, work.head / layout.group), first);
  const float factor = gradient_factor(call.scores, call.centres, work.sequence);
  UNROLL for (int n = 0; n < STRIPS; n++)
    call.dq.store(dq[n], {factor, factor}, layout.q, work.sequence.queries(work.head), work.row + team_row() + 16 * n, first);
}

// Slots of keys are numbered as those of queries are.
DEVICE int first_key_slot(const Layout& layout, int number) {
  return layout.kv.packed ? layout.kv.start(number) / CELL + number : number * ceil_div(layout.kv.size, CELL);
}

// Run by a whole warp. Finds the queries of the slab that see a slot of keys.
DEVICE void find_keys(const SlabBackward& call, Shared& shared, int slot, int head) {
  const Layout& layout = call.layout;
  const int number = search_together(layout.count, slot, [&](int n) { return first_key_slot(layout, n); });
  const Sequence sequence = layout.sequence(number);
  const int tile = slot - first_key_slot(layout, number), origin = call.slab.first_slot - layout.first_slot(number, CELL);
  const bool exists = tile >= 0 && tile < ceil_div(sequence.band.columns, CELL);
  const Range all = exists ? sequence.band.transposed().blocks_seen(tile * CELL, CELL, CELL) : Range{};
  const Range here = {max(all.start, origin), min(all.stop, origin + call.slab.slots)};
  if (lane() > 0) return;
  shared.work = {sequence, head, tile * CELL, tile * CELL, CELL, here.start * CELL, here.stop - here.start};
  shared.continues = all.start < here.start;
  shared.goes_on = all.stop > here.stop;
}

template <int WIDTH>
DEVICE void make_dk_or_dv(const SlabBackward& call, Shared& shared, bool of_dv, const Strided& operand,
                          const Target<WIDTH>& target, float factor, int slice, float4* carry) {
  constexpr int COLUMNS = Slices<WIDTH>::COLUMNS, QUADS = 2 * steps_of(COLUMNS);
  Sums<Slices<WIDTH>::COLUMNS> sums;  // NVRTC 12.1 and older crash on the local name here
  UNROLL for (int i = 0; i < STRIPS * QUADS; i++) {
    const float4 kept = shared.continues ? carry[i * THREADS] : float4{};
    float* x = sums[i / QUADS] + i % QUADS * 4;
    x[0] = kept.x, x[1] = kept.y, x[2] = kept.z, x[3] = kept.w;
  }
  RowSums unused;
  multiply_slab<true, WIDTH>(sums, unused, call, shared, of_dv, operand, slice * COLUMNS);
  if (shared.goes_on) {
    UNROLL for (int i = 0; i < STRIPS * QUADS; i++) {
      const float* x = sums[i / QUADS] + i % QUADS * 4;
      carry[i * THREADS] = {x[0], x[1], x[2], x[3]};
    }
    return;
  }
  const Work& work = shared.work;
  UNROLL for (int n = 0; n < STRIPS; n++)
    target.store(sums[n], {factor, factor}, call.layout.kv, call.layout.keys(work.sequence, work.head),
                 work.row + team_row() + 16 * n, slice * COLUMNS);
}

extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY) slab_products(const __grid_constant__ SlabBackward call) {
  Shared& shared = shared_memory<Shared, SHARED_ROOM>();
  const Layout& layout = call.layout;
  const Slab& slab = call.slab;
  const int query_tasks = slab.kv_heads * layout.group * slab.slots * Slices<DIM>::COUNT;
  if (blockIdx.x < query_tasks) return make_dq(call, shared, blockIdx.x);

  // The other blocks share the keys of the slab's sequences. The host has guessed how many those are.
  const int index = blockIdx.x - query_tasks, task = index % KEY_TASKS;
  const int head = slab.first_head + index / KEY_TASKS % slab.kv_heads;
  const int each = KEY_TASKS * slab.kv_heads, start = first_key_slot(layout, Slab::owner(layout, slab.first_slot));
  const int stop = first_key_slot(layout, Slab::owner(layout, slab.first_slot + slab.slots - 1) + 1);
  NO_UNROLL for (int slot = start + index / each; slot < stop; slot += (gridDim.x - query_tasks) / each) {
    __syncthreads();
    if (threadIdx.x < 32) find_keys(call, shared, slot, head);
    __syncthreads();
    if (shared.work.blocks <= 0) continue;
    float4* carry = slab.carry + ((Offset)slot * KEY_TASKS + task) * (CELL * SLICE / 4) + threadIdx.x;
    const float factor = gradient_factor(call.scores, call.centres, shared.work.sequence);
    if (task < Slices<DIM>::COUNT) make_dk_or_dv(call, shared, false, call.q, call.dk, factor, task, carry);
    else make_dk_or_dv(call, shared, true, call.d_out, call.dv, call.scores.gain() / P_SCALE, task - Slices<DIM>::COUNT, carry);
  }
}
