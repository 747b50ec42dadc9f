// Writes P' and dS' for a run of cells of one tile of queries: see slab.cuh.
//
// S' = K Q' and then dP' = V dO' are summed over the head, DEPTH columns at a time. Both operands stream through two
// stages of shared memory. The eight warps form a grid of 4 x 2 over a cell.
#include "differentiate.cuh"
#include "slab.cuh"

constexpr int HEIGHT = CELL / 4, WIDTH = CELL / 2;  // of a warp's part
using Part = float[HEIGHT / 16][WIDTH / 2];
using Panel = Tile<CELL, DEPTH>;

DEVICE int own_key() { return threadIdx.x / 64 * HEIGHT; }
DEVICE int own_query() { return threadIdx.x / 32 % 2 * WIDTH; }

struct Shared {
  Panel keys[2], queries[2];
  QueryTerms<CELL> terms;
  Work work;
};

DEVICE void add_panel(Part& s, Panel& keys, Panel& queries) {
  // Converted panels have sizes of their own, so each is summed apart.
  constexpr int AT_ONCE = CONVERTED ? DEPTH / 16 : 1;
  UNROLL for (int first = 0; first < DEPTH / 16; first += AT_ONCE) {
    Operand left[HEIGHT / 16][AT_ONCE];
    UNROLL for (int strip = 0; strip < HEIGHT / 16; strip++)
      UNROLL for (int k = 0; k < AT_ONCE; k++) left[strip][k] = keys.left(own_key(), 0, 16 * strip, 16 * (first + k));
    UNROLL for (int n = 0; n < WIDTH / 16; n++) {
      float own[HEIGHT / 16][8] = {};
      UNROLL for (int k = 0; k < AT_ONCE; k++) {
        const Operand right = queries.right<false>(own_query(), 0, 16 * n, 16 * (first + k));
        UNROLL for (int strip = 0; strip < HEIGHT / 16; strip++)
          multiply<false, true>(CONVERTED ? own[strip] : s[strip] + 8 * n, own[strip], left[strip][k], right);
      }
      UNROLL for (int strip = 0; strip < HEIGHT / 16 && CONVERTED; strip++)
        UNROLL for (int i = 0; i < 8; i++)
          s[strip][8 * n + i] += own[strip][i] * keys.left_factor(own_key() + 16 * strip + 8 * half_of(i) + quad()) *
                                 queries.size(own_query() + thread_column() + column_of(8 * n + i));
    }
  }
}

DEVICE void write(Weights& to, int strip, const float (&x)[WIDTH / 2]) {
  UNROLL for (int n = 0; n < WIDTH / 16; n++)
    to[own_key() / 16 + strip][own_query() / 16 + n][lane()] = Elements<8>::of(x + 8 * n);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) slab_scores(const __grid_constant__ SlabBackward call) {
  Shared& shared = shared_memory<Shared, SHARED_ROOM>();
  const Layout& layout = call.layout;
  const Slab& slab = call.slab;
  const int runs = ceil_div(slab.reach, call.run), tile = blockIdx.x / runs, slot = slab.first_slot + tile % slab.slots;
  if (threadIdx.x < 32) {
    Work found = Slab::queries_of(layout, slot, slab.first_head * layout.group + tile / slab.slots);
    const int each = ceil_div(found.blocks, max(1, ceil_div(found.blocks, call.run))), skipped = blockIdx.x % runs * each;
    found.column += skipped * CELL;
    found.blocks = min(each, found.blocks - skipped);
    if (lane() == 0) shared.work = found;
  }
  __syncthreads();
  const Work& work = shared.work;
  const Sequence& sequence = work.sequence;
  Scan<false, CELL> scan(work);
  const auto next_block = [&] { return scan.next(layout, call.mask, work, work.head, 1); };
  Block block = next_block();
  if (!block.exists()) return;

  // The operands of one of a cell's two sums
  struct Heads {
    Spaced keys, queries;
    int key_count, query_count, width;
  };
  const auto heads_of = [&](const Strided& of_keys, const Strided& of_queries, Block block, int width) {
    return Heads{rows_of(of_keys, layout.keys(sequence, work.head / layout.group), block.column),
                 rows_of(of_queries, sequence.queries(work.head), work.row),
                 sequence.band.columns - block.column, sequence.band.rows - work.row, width};
  };
  Copy<CELL, DEPTH> keys, queries;
  int stage = 0;
  const auto start = [&](const Heads& heads, int column) {
    keys.start(shared.keys[stage], heads.keys.from(column), heads.key_count, heads.width - column);
    queries.start(shared.queries[stage], heads.queries.from(column), heads.query_count, heads.width - column);
  };
  // `then` starts the first panel of the next sum.
  const auto multiply_heads = [&](Part& s, const Heads& heads, auto then) {
    NO_UNROLL for (int column = DEPTH; column < heads.width + DEPTH; column += DEPTH) {
      keys.land(shared.keys[stage]);
      queries.land(shared.queries[stage]);
      await_tiles();
      stage ^= 1;
      if (column < heads.width) start(heads, column);
      else then();
      add_panel(s, shared.keys[stage ^ 1], shared.queries[stage ^ 1]);
    }
  };
  const auto near = [&](Block block) { return heads_of(call.k, call.q, block, DIM); };
  const auto far = [&](Block block) { return heads_of(call.v, call.d_out, block, VALUE_DIM); };

  start(near(block), 0);
  TermsCopy<CELL> terms;
  terms.start(call.statistics, layout.q, sequence.queries(work.head), work.row);
  terms.land(shared.terms);
  NO_UNROLL do {
    Part s = {}, dp = {};
    const Block next = next_block();
    multiply_heads(s, near(block), [&] { start(far(block), 0); });
    multiply_heads(dp, far(block), [&] {
      if (next.exists()) start(near(next), 0);
    });
    Cell& cell = slab.cell(layout, work.head, slot, block.column);
    UNROLL for (int strip = 0; strip < HEIGHT / 16; strip++) {
      const Place<true> at = {sequence, work.head, block.column + own_key() + 16 * strip, work.row + own_query()};
      const bool on_edge = !Reach::of<true>(sequence.band.transposed(), at.row, at.row + 15).covers(at.column, WIDTH);
      differentiate(s[strip], dp[strip], call.scores, at, on_edge, block.whole, shared.terms, own_query());
      write(cell.p, strip, s[strip]);
      write(cell.ds, strip, dp[strip]);
    }
    block = next;
  } while (block.exists());
}
