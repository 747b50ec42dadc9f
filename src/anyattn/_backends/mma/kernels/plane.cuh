// A matrix of 16-bit floats in shared memory.
//
// It is stored in panels of up to 64 columns. In a panel the 16-byte runs of a row are permuted, so that the same run of
// eight neighbouring rows lies in eight different groups of banks.
#pragma once
#include "ptx.cuh"

// COLUMNS is a multiple of 16.
template <int ROWS, int COLUMNS>
struct alignas(128) Plane {
  static constexpr int PANEL = COLUMNS % 64 == 0 ? 64 : COLUMNS % 32 == 0 ? 32 : 16;
  char bytes[2 * ROWS * COLUMNS];

  // The element at (row + down, column + across). The first two may vary between threads, and the others should be
  // constants: `down` a multiple of 8, and `across` one that shares no bit below PANEL with `column`.
  static DEVICE unsigned place(unsigned row, unsigned column, int down, int across) {
    const unsigned plain = 2 * PANEL * (column / PANEL * ROWS + row) + 2 * (column % PANEL);
    return (plain ^ plain / 128 % (PANEL / 8) * 16 ^ 2 * (across % PANEL)) + 2 * PANEL * (across / PANEL * ROWS + down);
  }

  template <class T>
  DEVICE T& at(int row, int column, int down = 0, int across = 0) {
    return *reinterpret_cast<T*>(bytes + place(row, column, down, across));
  }

  DEVICE unsigned address(int row, int column, int down, int across) const {
    return shared_address(bytes) + place(row, column, down, across);
  }
};
