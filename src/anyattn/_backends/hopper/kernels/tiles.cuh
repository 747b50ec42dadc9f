// Matrices in shared memory, and the copies that fill them.
#pragma once
#include "mma.cuh"
#include "pipeline.cuh"
#include "sequences.cuh"

// Some tokens of q, k, v or dO, as coordinates in a TMA tensor map.
//
// TMA reads zeros outside a map, but a sequence ends in the middle of its tensor. So the map has LIMIT rows, and two
// more dimensions whose coordinates, `low` and `high`, together add any offset to the address. The offset is chosen to
// put the sequence's last token in the map's last row. Whatever lies past the sequence or the head dim then reads as
// zeros.
struct Slice {
  static constexpr int LIMIT = 1 << 30;
  const void* map;
  int first, low, high;

  // A box wholly past the end can fault. The row that is read instead is never used.
  DEVICE int coordinate(int row) const { return min(first + row, LIMIT - 1); }

  // The part that holds this row. A paged cache has several.
  DEVICE const Slice& around(int row) const { return *this; }

  // Copies 64 columns of as many rows as the map was made for: to this block, or to both of a cluster.
  template <bool BOTH = false>
  DEVICE void copy(void* to, Barrier& barrier, int row, int column) const {
    row = coordinate(row);
#define COPY_BOX(SUFFIX, MASK)                                                                                 \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" SUFFIX            \
               " [%0], [%1, {%3, %4, %5, %6}], [%2]" MASK ";"                                                  \
               ::"r"(shared_address(to)), "l"(map), "r"(barrier.address()), "r"(column), "r"(row), "r"(low),   \
               "r"(high), "h"((unsigned short)3) : "memory")
    if constexpr (BOTH) COPY_BOX(".multicast::cluster", ", %7");
    else COPY_BOX("", "");
  }
};

struct alignas(64) Source {
  char map[128];
  const uint4* data;
  Offset batch_step, token_step, head_step;  // strides, in units of 16 bytes

  DEVICE Slice operator[](const Tokens& of) const {
    const Offset offset = of.batch * batch_step + (of.start + of.length - Slice::LIMIT) * token_step + of.head * head_step;
    return {map, Slice::LIMIT - of.length, int(offset) & (Slice::LIMIT - 1), int(offset >> 30) & (Slice::LIMIT - 1)};
  }

  DEVICE bool is_same(const Source& other) const {
    return data == other.data && batch_step == other.batch_step && token_step == other.token_step && head_step == other.head_step;
  }

  DEVICE void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }
};

// Panels of 64 columns with the 128-byte swizzle, as TMA writes them.
template <int ROWS, int COLUMNS>
struct alignas(1024) Tile {
  static constexpr int PANELS = ceil_div(COLUMNS, 64);
  Element panels[PANELS][ROWS][64];

  template <class From>
  DEVICE void load(const From& from, Barrier& barrier, int row, int column = 0) {
    UNROLL for (int i = 0; i < PANELS; i++) from.copy(panels[i], barrier, row, column + 64 * i);
  }

  // For a product that sums over the columns, from this row and panel on.
  DEVICE Operand<false, true, 16, 1024, 32, ROWS * 128> by_columns(int row = 0, int panel = 0) const { return panels[panel][row]; }

  // For a product that sums over the rows, from this panel on.
  DEVICE Operand<true, true, ROWS * 128, 1024, 2048> by_rows(int panel = 0) const { return panels[panel]; }

  // Reads a warpgroup's 64 rows, from this one on, as a left operand.
  template <int PAIRS>
  DEVICE void read(Pair (&to)[PAIRS], int row) const {
    const unsigned from = shared_address(panels[0][row + threadIdx.x % 128 / 32 * 16 + lane() % 16]);
    UNROLL for (int k = 0; k < PAIRS / 4; k++)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[4 * k]), "=r"(to[4 * k + 1]), "=r"(to[4 * k + 2]), "=r"(to[4 * k + 3])
                   : "r"(from + k / 4 * ROWS * 128 + 16 * ((k % 4 * 2 + lane() / 16) ^ lane() % 8)) : "memory");
  }
};

// Rows that have been found, and can be copied without delay.
struct SliceRows {
  Slice from;
  int row;

  // Fills a tile from this column on, and so completes `full`.
  template <class Buffer>
  DEVICE void copy(Buffer& tile, Barrier& full, int column = 0) const { tile.load(from, full.expect(sizeof(tile)), row, column); }
};

template <int ROWS>
DEVICE SliceRows find_rows(const Slice& from, int row) { return {from, row}; }

// Loads a tile once its buffer is free.
template <int ROWS, int COLUMNS, int DEPTH, class From>
DEVICE void fill(Tile<ROWS, COLUMNS>& tile, Gate<DEPTH>& gate, unsigned use, const From& from, int row) {
  const auto rows = find_rows<ROWS>(from, row);
  rows.copy(tile, gate.await_empty(use));
}

// Run by all threads of the block, before its first barrier.
template <int THREADS, class Buffer>
DEVICE void clear_shared(Buffer& buffer) {
  for (int i = threadIdx.x; i < sizeof(buffer) / 16; i += THREADS) reinterpret_cast<uint4*>(&buffer)[i] = {};
  publish_shared();
}

// For a warpgroup whose products read a tile. If `copy_run` has filled it, the tile was GATHERED.
template <bool GATHERED, int DEPTH>
DEVICE void await_tile(Gate<DEPTH>& gate, unsigned use) {
  gate.await_full(use);
  if (GATHERED) publish_shared();
}

// Copies plain bytes from global memory.
template <class T>
DEVICE void load_bytes(T& to, const void* from, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(&to)), "l"(from), "n"(sizeof(T)), "r"(barrier.address()) : "memory");
}

// Copies or adds floats in shared memory to global memory, and returns once they have been read.
DEVICE void send_to_global(void* to, const void* from, int bytes, bool add) {
#define SEND(OPERATION) asm volatile(OPERATION " [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory")
  if (add) SEND("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32");
  else SEND("cp.async.bulk.global.shared::cta.bulk_group");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void await_global_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// A matrix stored as blocks of 8 x 8, each 128 contiguous bytes. A block holds one register of a packed accumulator,
// from all lanes of a warp.
template <int ROWS, int COLUMNS>
struct alignas(128) BlockTile {
  Element blocks[COLUMNS / 8][ROWS][8];

  DEVICE Operand<false, false, ROWS * 16, 128, ROWS * 32> by_columns(int column = 0) const {
    return blocks[column / 8];
  }

  DEVICE Operand<true, false, 128, ROWS * 16, 256> by_rows(int column = 0, int row = 0) const { return blocks[column / 8][row]; }

  // Writes a warpgroup's packed accumulator to shared memory, from this row on.
  DEVICE void write(const Pair (&from)[COLUMNS / 4], int row = 0) {
    const unsigned to = shared_address(blocks[lane() / 16][row + threadIdx.x % 128 / 32 * 16 + lane() % 16]);
    UNROLL for (int k = 0; k < COLUMNS / 16; k++)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(to + k * ROWS * 32), "r"(from[4 * k]), "r"(from[4 * k + 1]), "r"(from[4 * k + 2]),
                   "r"(from[4 * k + 3]) : "memory");
  }

  // Pair i of this thread's packed accumulator lies at own() + place(i).
  DEVICE Pair* own() { return reinterpret_cast<Pair*>(blocks[0][thread_row()]) + lane() % 4; }
  static constexpr int place(int i) { return i / 2 * ROWS * 4 + i % 2 * 32; }
};
