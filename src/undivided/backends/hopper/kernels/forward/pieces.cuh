// How the threads of the loading warpgroup share out a block of K or V, in pieces of 16 bytes.
#pragma once
#include "forward/memory.cuh"

// With four lanes to a row, and rows r and r ^ 5 side by side, eight lanes' pieces of FP8 fall on different banks, and
// so do the halves that they are widened to.
struct Pieces {
  static constexpr int LANES = FP8_CACHE && BLOCK_K >= 32 ? 4 : 8;  // that share a row
  static constexpr int ROW_STEP = WARPGROUP / LANES;
  static constexpr int ROWS = BLOCK_K / ROW_STEP;  // of a thread
  static_assert(!HAS_LOADERS || (BLOCK_K % ROW_STEP == 0 && ROWS <= LANES));

  const u32 thread = held(threadIdx.x % WARPGROUP);

  static DEVICE constexpr int per_row(int bytes) { return ceil_div(bytes, 16 * LANES); }

  DEVICE int row(int i) const {
    u32 own = thread / LANES;
    return (LANES == 4 ? own & ~7 | own / 2 % 4 ^ own % 2 * 5 : own) + i * ROW_STEP;
  }
  DEVICE int byte(int j) const { return 16 * (thread % LANES + j * LANES); }

  // The address of piece j of row i. With SPREAD 2, that of the first half of what it is widened to.
  template <int SPREAD = 1, class Block> DEVICE u32 in(const Block& block, int i, int j) const {
    u32 first = block.address(row(0), SPREAD * byte(0) / 2);
    return Block::along(first, SPREAD * j * LANES / 2) + i * ROW_STEP * LINE_BYTES;
  }
};
