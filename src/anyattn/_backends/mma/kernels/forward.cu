// The forward pass.
//
// A thread block takes ROWS rows of queries and streams BLOCK keys at a time, from the last to the first. There is one
// tile for K and one for V: V is on its way while S = Q K' runs, and the next K while O += P V does. Where the two
// do not fit, they are OVERLAID, and wait in registers.
//
// In latent attention v is the first columns of k. With LATENT the kernel checks for that, and then reads only K, which
// takes turns at the two tiles.
#include "band.cuh"
#include "ending.cuh"
#include "grid.cuh"
#include "pages.cuh"
#include "raw.cuh"

#if RAW
template <int WIDTH> using KeyTile = RawTile<BLOCK, WIDTH>;
template <int WIDTH> using KeyCopy = Copy<BLOCK, WIDTH / 2>;
static_assert(DIRECT && (!LATENT || TEAM == 4));
#else
template <int WIDTH> using KeyTile = Tile<BLOCK, WIDTH>;
template <int WIDTH> using KeyCopy = Copy<BLOCK, WIDTH, Cached>;
#endif

#define SPLIT_KEYS (RAW && !HELD)
#if SPLIT_KEYS
#include "split_keys.cuh"
using Queries = SharedQueries;
using TeamScores = Gathering;
#else
using Queries = Resident<DIM, HELD>;
using TeamScores = Exchange;
using OwnProducts = Products;
#endif

struct Forward {
  Strided q;
  StridedOf<Cached> k, v;
  Layout layout;
  Grid grid;
  Pages pages;
  Shares shares;
  Results results;
  Scores scores;
};

#if OVERLAID
union Streamed {
#else
struct Streamed {
#endif
  KeyTile<DIM> k;
  KeyTile<LATENT ? DIM : VALUE_DIM> v;

  // Planes are stored in panels, so a tile starts with any narrower one.
  template <int WIDTH>
  DEVICE KeyTile<WIDTH>& at(bool second) { return *static_cast<KeyTile<WIDTH>*>(second ? (void*)&v : &k); }
};

static_assert(!LATENT || (DIRECT && DIM % 64 == 0 && VALUE_DIM % 64 == 0 && DIM > VALUE_DIM));

struct Shared {
  Streamed tiles;
  Queries::Room q;
  TeamScores exchange;
  Work work;
  Share share;
  const Cached *first_k, *first_v;  // of the band, or with PAGED of the cache, in the tile's head
};

constexpr int IDLE_WRITERS = 1024;  // so many blocks also check the lengths, and write the rows that no tile covers

DEVICE void find_work(const Forward& call, Shared& shared) {
  const Grid& grid = call.grid;
  Shares::Task task = {0, 0, {0, 1}};
  Work work = {};
  if (call.shares.most == 1) {
    work = grid.find<false>(call.layout, blockIdx.x);
  } else {
    const auto tiles = [&](int queries) { return grid.heads * ceil_div(queries * grid.fold.value, ROWS); };
    task = Tasks<false, decltype(tiles)>(call.shares, call.layout, tiles).find(blockIdx.x);  // sorting would delay the block
    if (task.number >= 0)
      work = grid.tile<false>(call.layout.sequence(task.number), task.index % grid.heads, task.index / grid.heads);
    const Range own = task.share.of(work.blocks);
    work.column += own.start * BLOCK;
    work.blocks = own.stop - own.start;
  }
  const Tokens keys = call.layout.keys(work.sequence, work.head * call.grid.fold.value / call.layout.group);
  if (lane() > 0) return;
  shared.work = work;
  shared.share = task.share;
  shared.first_k = PAGED ? call.k.at(0, 0, keys.head) : call.k.at(keys.batch, keys.start, keys.head);
  shared.first_v = PAGED ? call.v.at(0, 0, keys.head) : call.v.at(keys.batch, keys.start, keys.head);
}

extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY) forward(const __grid_constant__ Forward call) {
  Shared& shared = shared_memory<Shared, SHARED_ROOM>();
  const Layout& layout = call.layout;
  const Divisor& fold = call.grid.fold;
  if (blockIdx.x < IDLE_WRITERS) {
    const int warp = blockIdx.x * WARPS + threadIdx.x / 32, warps = min(gridDim.x, IDLE_WRITERS) * WARPS;
    call.results.fill_idle_rows(layout, warp, warps);
    if (PAGED && call.results.report) call.pages.check(layout, warp, warps, call.results.report);
  }
  if (threadIdx.x < 32) find_work(call, shared);
  __syncthreads();
  const Work& work = shared.work;
  const Band& band = work.sequence.band;
  if (band.rows == 0) return;

  // It is found before a barrier, so that a copy can start right after, unless it is cheap and Q needs the registers.
  constexpr bool LATE = HELD && !PAGED;
  const auto token = [&](Block block, int row) { return work.sequence.kv_start + min(max(0, block.column) + row, band.columns - 1); };
  // Loads return in order. So a block's pages are looked up before the copies of the block ahead of it start.
  const auto pages_of = [&](const auto& copy, Block block) {
    return copy.look_up([&](int row) { return PAGED ? call.pages.listed(work.sequence.number, call.pages.size.into(token(block, row))) : 0; });
  };
  const auto source = [&](const auto& copy, const StridedOf<Cached>& from, const Cached* first, Block block, const auto& pages) {
#if PAGED
    return copy.scattered(pages, [&](int row, int page) { return call.pages.row(from, first, token(block, row), page); });
#else
    return SpacedOf<Cached>{first + block.column * from.token_stride, from.token_stride};
#endif
  };
  const auto strip = [&](int n, int column = 0) {
    return Strip{work.sequence, work.head, fold, work.row + team_row() + 16 * n + quad(), column};
  };
  Scan<false, BLOCK> scan(work);
  Block block = call.grid.next(scan, layout, work);
  Sums<VALUE_DIM> out = {};
  OnlineSoftmax softmax[STRIPS];

  if (block.exists()) {
    KeyCopy<DIM> k;
    KeyCopy<VALUE_DIM> v;
    auto v_pages = pages_of(v, block);
    k.start(shared.tiles.k, source(k, call.k, shared.first_k, block, pages_of(k, block)), band.columns - block.column);
    const auto query = [&](int row, int down) {
      const Strip at = {work.sequence, work.head, fold, work.row + row + down};
      return call.q.at(work.sequence.batch, work.sequence.q_start + at.token(0), at.head(0));
    };
    const Queries q(shared.q, query, band.rows * fold.value - work.row);
    const int top = work.row + team_row();
    const Reach reach = Reach::of<false>(band, fold.into(top), fold.into(top + 16 * STRIPS - 1));

    const bool latent = LATENT && call.k.is_same(call.v);
    bool swapped = false;
    NO_UNROLL do {
      // S, while V arrives
      OwnProducts s;
      const int column = block.column + (SPLIT_KEYS ? 16 * member() : 0);
      const auto shape_scores = [&](int n) {
        const Strip at = strip(n, column);
        call.scores.change(s[n], at);
        if (!reach.covers(block.column, BLOCK)) hide(s[n], band, column, [&](int half) { return at.token(half); });
        call.scores.mask(s[n], at, block.whole);
      };
      const auto weigh_scores = [&](int n, float2 top) {
        if (softmax[n].advance(s[n], call.scores, top)) scale_rows(out[n], softmax[n].factor);
        call.scores.drop(s[n], strip(n, column));
      };
      const bool works = !SKIPS || reach.touches(block.column, BLOCK);
      const int columns = band.columns;
      Block next = LATENT || PAGED ? call.grid.next(scan, layout, work) : block;
      const auto values = source(v, call.v, shared.first_v, block, v_pages);
      const auto k_pages = pages_of(k, next);
      v_pages = pages_of(v, next);
      if (OVERLAID) __syncthreads();
      k.land(shared.tiles.k);
      await_tiles();
      if (!latent)
        v.start(shared.tiles.at<VALUE_DIM>(true), LATE ? source(v, call.v, shared.first_v, block, v_pages) : values, columns - block.column);
      else if (next.exists())
        k.start(shared.tiles.at<DIM>(!swapped), source(k, call.k, shared.first_k, next, k_pages), columns - next.column);
      if (works) {
        inner<false>(s, q, shared.tiles.at<DIM>(swapped));
        UNROLL for (int n = 0; n < STRIPS && SPLIT_KEYS; n++) shape_scores(n);
        shared.exchange.put(s);
      }

      // The softmax and P V, while the next K arrives
      if (!LATENT && !PAGED) next = call.grid.next(scan, layout, work);
      const auto keys = source(k, call.k, shared.first_k, next, k_pages);
      if (OVERLAID || latent) __syncthreads();
      if (!latent) {
        v.land(shared.tiles.at<VALUE_DIM>(true));
        await_tiles();
        if (next.exists()) k.start(shared.tiles.k, LATE ? source(k, call.k, shared.first_k, next, k_pages) : keys, columns - next.column);
      }
      if (works) {
        Rounded p;
#if SPLIT_KEYS
        UNROLL for (int n = 0; n < STRIPS; n++) weigh_scores(n, shared.exchange.top(n));
        shared.exchange.gather(p, s);
#else
        shared.exchange.complete(s);
        UNROLL for (int n = 0; n < STRIPS; n++) {
          shape_scores(n);
          weigh_scores(n, tops_of(s[n]));
        }
        round_weights(p, s);
#endif
        accumulate(out, p, shared.tiles.at<VALUE_DIM>(!latent || swapped));
      }
      swapped = latent && !swapped;
      block = next;
    } while (block.exists());
#if SPLIT_KEYS
    shared.exchange.add_sums(softmax);
#endif
  }

  UNROLL for (int n = 0; n < STRIPS; n++) {
    const Ending ending = {layout, call.results, call.shares, shared.share, strip(n), band.rows};
    ending.finish(softmax[n], call.scores, member() == 0);
    if (RAW) restore_columns(out[n]);
    ending.store<TEAM>(out[n], softmax[n].factor, 16 * member());
  }
}
