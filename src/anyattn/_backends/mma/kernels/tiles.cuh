// Tiles of q, k, v and dO in shared memory, and how they get there.
//
// A block has WARPS warps. They form teams of TEAM, each of which shares some rows. The members of a team take turns at
// the head dim, 16 columns each, so that a wide head fits their registers.
#pragma once
#include "float8.cuh"
#include "formats.cuh"
#include "fragment.cuh"
#include "sequences.cuh"

constexpr int THREADS = 32 * WARPS;

DEVICE int team() { return threadIdx.x / (32 * TEAM); }
DEVICE int member() { return threadIdx.x / 32 % TEAM; }

// How many times a warp takes 16 columns of a head.
constexpr int steps_of(int width) { return ceil_div(width, 16 * TEAM); }

template <int ROWS, int WIDTH, bool = CONVERTED>
struct Tile {
  static constexpr int COLUMNS = 16 * TEAM * steps_of(WIDTH);  // zeros from WIDTH on
  Plane<ROWS, COLUMNS> planes[PARTS];

  DEVICE float size(int) const { return 1; }
  DEVICE float left_factor(int) const { return 1; }

  // As `load_left` and `load_right`.
  DEVICE Operand left(int row, int column, int down, int across) {
    Operand x;
    UNROLL for (int part = 0; part < PARTS; part++) x.part[part] = load_left<false>(planes[part], row, column, down, across);
    return x;
  }

  template <bool BY_ROWS>
  DEVICE Operand right(int row, int column, int down, int across) {
    Operand x;
    UNROLL for (int part = 0; part < PARTS; part++) x.part[part] = load_right<BY_ROWS>(planes[part], row, column, down, across);
    return x;
  }
};

template <int ROWS, int WIDTH>
struct Tile<ROWS, WIDTH, true> : Tile<ROWS, WIDTH, false> {
  float sizes[ROWS];

  DEVICE float size(int row) const { return sizes[row]; }
  DEVICE float left_factor(int row) const { return Size{sizes[row]}.on_the_left(); }
};

// Whether copies go straight to shared memory. If not, a thread holds its part of a tile in registers on the way.
constexpr bool DIRECT = SM >= 80 && !CONVERTED;

// Waits for this thread's direct copies, and then for the block.
DEVICE void await_tiles() {
  if (DIRECT) await_copies();
  __syncthreads();
}

// Evenly spaced rows.
template <class Stored>
struct SpacedOf {
  const Stored* first;
  Offset stride;

  DEVICE const Stored* operator()(int row, int down) const { return first + row * stride + down * stride; }
  DEVICE SpacedOf from(int column) const { return {first + column, stride}; }
};

using Spaced = SpacedOf<Element>;

DEVICE Spaced rows_of(const Strided& from, const Tokens& tokens, int row) {
  return {from.at(tokens.batch, tokens.start + row, tokens.head), from.token_stride};
}

constexpr int power_below(int n) { return n < 2 ? 1 : 2 * power_below(n / 2); }

// All threads call `start`, later `land`, and then `await_tiles`. A direct copy writes to the tile from its start on,
// and any other only in `land`. source(row, down) is the address of row `row + down`, with `down` a constant.
// Rows from `count` on, and columns from `width` on, are not read, and become zeros.
template <int ROWS, int WIDTH, class Stored = Element>
class Copy {
  using Run = decltype(eight_at((const Stored*)nullptr));
  using To = Tile<ROWS, WIDTH>;
  static constexpr bool DIRECT = ::DIRECT && sizeof(Stored) > 1;  // float8 is widened as it lands
  static constexpr int PANEL_RUNS = Plane<ROWS, To::COLUMNS>::PANEL / 8, RUNS = To::COLUMNS / 8;
  // So many lanes share a row. The block must take a multiple of eight rows at a time.
  static constexpr int WIDEST = WARPS % 2 && PANEL_RUNS > 4 ? 4 : PANEL_RUNS;
  static constexpr int LANES = WIDEST * ROWS >= THREADS ? WIDEST : power_below(THREADS / ROWS);
  static constexpr int DOWN = THREADS / LANES, OWN_ROWS = ceil_div(ROWS, DOWN), OWN_RUNS = ceil_div(RUNS, LANES);
  Run held[OWN_ROWS][OWN_RUNS];

  static DEVICE int row() { return threadIdx.x / LANES; }
  static DEVICE int column() { return threadIdx.x % LANES * 8; }
  static DEVICE bool has_row(int i) { return DOWN * (i + 1) <= ROWS || row() + DOWN * i < ROWS; }
  static DEVICE bool is_within(int j, int width) { return 8 * LANES * (j + 1) <= width || column() + 8 * LANES * j < width; }

 public:
  // For rows whose addresses take work. The lanes that share rows each work on different ones.
  struct Entries {
    int own[ceil_div(OWN_ROWS, LANES)];
  };

  template <class Entry>
  static DEVICE Entries look_up(Entry entry) {
    Entries entries;
    UNROLL for (int i = 0; i < OWN_ROWS; i += LANES) entries.own[i / LANES] = entry(row() + DOWN * (i + lane() % LANES));
    return entries;
  }

  // A source that has a row at address(row, its entry).
  template <class Address>
  static DEVICE auto scattered(const Entries& entries, Address address) {
    Offset found[ceil_div(OWN_ROWS, LANES)];
    UNROLL for (int i = 0; i < OWN_ROWS; i += LANES)
      found[i / LANES] = (Offset)address(row() + DOWN * (i + lane() % LANES), entries.own[i / LANES]);
    return [=](int, int down) { return (const Stored*)__shfl_sync(WARP, found[down / DOWN / LANES], lane() / LANES * LANES + down / DOWN % LANES); };
  }

  template <class Source>
  DEVICE void start(To& tile, Source source, int count, int width = WIDTH) {
    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
      const Stored* from = reinterpret_cast<const Stored*>(source(row(), DOWN * i)) + column();
      UNROLL for (int j = 0; j < OWN_RUNS; j++) {
        if (!has_row(i) || !is_within(j, To::COLUMNS)) continue;
        const bool exists = row() < count - DOWN * i && is_within(j, width);
        if (DIRECT) copy_run(tile.planes[0].address(row(), column(), DOWN * i, 8 * LANES * j), from + 8 * LANES * j, exists);
        else held[i][j] = exists ? eight_at(from + 8 * LANES * j) : Run{};
      }
    }
  }

  DEVICE void land(To& tile) const {
    UNROLL for (int i = 0; i < OWN_ROWS && !DIRECT; i++) {
      Size size;
      if constexpr (CONVERTED) {
        size = size_of_row(i);
        if (has_row(i) && column() == 0) tile.sizes[row() + DOWN * i] = size.value;
      }
      UNROLL for (int j = 0; j < OWN_RUNS; j++)
        UNROLL for (int part = 0; part < PARTS; part++) {
          const Run& x = held[i][j];
          const auto pair = [&](int n) { return CONVERTED ? Converted(x.two(n), size).part[part] : x.pair(n); };
          const uint4 run = {pair(0), pair(1), pair(2), pair(3)};
          if (has_row(i) && is_within(j, To::COLUMNS))
            tile.planes[part].template at<uint4>(row(), column(), DOWN * i, 8 * LANES * j) = run;
        }
    }
  }

 private:
  DEVICE Size size_of_row(int i) const {
    float most = 0;
    UNROLL for (int j = 0; j < OWN_RUNS; j++)
      UNROLL for (int n = 0; n < 4; n++)
        if (is_within(j, WIDTH)) most = largest(most, held[i][j].two(n));
    return Size::of(warp_max<LANES>(most));
  }
};
