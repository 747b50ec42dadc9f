// With too few tiles to fill the card, the keys of a tile are split into shares, and merge.cu joins their results.
//
// A sequence gets shares in proportion to its part of the call's work. Only the device knows that, so a thread block
// goes through the lengths to find each of its tasks.
#pragma once
#include "sequences.cuh"

struct Share {
  int index, count;  // among those of its tile
  int first_part;    // of its sequence

  DEVICE Range of(unsigned blocks) const { return {int(blocks * index / count), int(blocks * (index + 1) / count)}; }
};

struct Shares {
  // A part is what one share gives for one head of one query. The parts of such a row lie together.
  float* outputs;      // [part][VALUE_DIM]
  float2* statistics;  // [part]
  int2* parts;         // [batch, tokens, heads]: a row's first part, and how many it has
  int room;            // in parts
  int most, least;     // the most shares of a tile, and the fewest keys of a share
  int wanted;          // tasks in all. With 0, each sequence gets as many as it can, whatever the others are
  int workers;         // tasks that run at once
  int queries;         // a sequence with more keeps its keys whole

  static constexpr int NO_TASK = -1, NO_ROOM = -2;  // only invalid lengths can leave a sequence without room

  struct Task {
    int number, index;  // a sequence and one of its tiles, or NO_TASK and how far past the last one this is
    Share share;
  };
};

// Finds tasks by their numbers, which must not decrease. A whole warp runs it.
//
// A sequence of so many queries has tiles(queries) tiles. Tasks have up to twice the mean size. With SORTS they fall into
// 32 ranks by that: the larger come first, so that the smaller even out the end.
template <bool SORTS, class Tiles>
class Tasks {
  const Shares& shares;
  const Layout& layout;
  Tiles tiles;
  float density = 1;                              // tasks for each key of a tile
  int rank = -1, rank_stop = 0;                   // the one that it looks at, if it sorts; and where the lane's own ends
  int first = 0, first_task = 0, first_part = 0;  // of the 32 sequences that it looks at

  DEVICE Band own_band() const { return first + lane() < layout.count ? layout.sequence(first + lane()).band : Band{}; }
  static DEVICE int keys(const Band& band) { return min(band.columns, band.high - band.low + 1); }

  DEVICE int count_of(const Band& band) const {
    return band.rows > shares.queries ? 1 : max(1, min(min(shares.most, keys(band) / shares.least), int(keys(band) * density)));
  }

  DEVICE int rank_of(const Band& band, int count) const { return 31 - clamp(int(16 * __fdividef(keys(band) * density, count)), 0, 31); }

  DEVICE void sort() {
    NO_UNROLL for (first = 0; first < layout.count; first += 32) {
      const Band band = own_band();
      const int count = count_of(band), own_rank = rank_of(band, count), own_tasks = tiles(band.rows) * count;
      _Pragma("unroll 8") for (int n = 0; n < 32; n++) {
        const int its_rank = __shfl_sync(WARP, own_rank, n), its_tasks = __shfl_sync(WARP, own_tasks, n);
        if (its_rank <= lane()) rank_stop += its_tasks;
      }
    }
    rank = 0;
  }

 public:
  DEVICE Tasks(const Shares& shares, const Layout& layout, Tiles tiles) : shares(shares), layout(layout), tiles(tiles) {
    if (!shares.wanted) return;
    float work = 0, tile_count = 0, longest = 0;
    NO_UNROLL for (; first < layout.count; first += 32) {
      const Band band = own_band();
      const float own = tiles(band.rows);
      work += own * keys(band), tile_count += own, longest = fmaxf(longest, own ? keys(band) : 0);
    }
    work = warp_sum(work), tile_count = warp_sum(tile_count), longest = warp_max(longest);
    const bool fill_one_wave = tile_count <= shares.workers && longest * shares.workers <= 1.125f * work;
    density = fill_one_wave ? 0 : __fdividef(shares.wanted, work);
    if (SORTS && longest * tile_count > 1.125f * work) sort();
    first = 0;
  }

  DEVICE Shares::Task find(int task) {
    if (SORTS && rank >= 0) {
      const int due = __ffs(__ballot_sync(WARP, task < rank_stop)) - 1;
      if (due < 0) return {Shares::NO_TASK, task - __shfl_sync(WARP, rank_stop, 31), {0, 1}};
      if (due > rank) rank = due, first = first_part = 0, first_task = __shfl_sync(WARP, rank_stop, due - 1);
    }
    NO_UNROLL for (; first < layout.count; first += 32) {
      const Band band = own_band();
      const int count = count_of(band);
      const bool is_due = !SORTS || rank < 0 || rank_of(band, count) == rank;
      const int own_tiles = is_due ? tiles(band.rows) : 0, own_parts = count > 1 ? band.rows * layout.q.heads * count : 0;
      const int stop = first_task + running_sum(own_tiles * count), parts_stop = first_part + running_sum(own_parts);
      if (const unsigned reached = __ballot_sync(WARP, task < stop)) {
        const auto of_owner = [&](int x) { return __shfl_sync(WARP, x, __ffs(reached) - 1); };
        const int index = task - of_owner(stop - own_tiles * count), each = of_owner(own_tiles);
        const int own_first = of_owner(parts_stop - own_parts);
        const bool fits = unsigned(of_owner(parts_stop)) <= shares.room && own_first >= 0;
        return {fits ? first + __ffs(reached) - 1 : Shares::NO_ROOM, index % each, {index / each, of_owner(count), own_first}};
      }
      first_task = __shfl_sync(WARP, stop, 31);
      first_part = __shfl_sync(WARP, parts_stop, 31);
    }
    return {Shares::NO_TASK, task - first_task, {0, 1}};
  }
};
