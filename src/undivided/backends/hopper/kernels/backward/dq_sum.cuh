// The fp32 sum of dQ over the key tiles, in global memory: (batch, heads, panels, seq_q, 64) floats.
//
// A warp's 16 rows of one panel are contiguous there, so one bulk reduction adds them, and its size clips them at the
// end of a sequence. Within a row, groups of 8 floats are swizzled, which keeps the staging free of bank conflicts.
#pragma once
#include "common/matrix.cuh"

constexpr int SUM_PANELS = (DIM + LINE - 1) / LINE;

DEVICE int swizzled_column(int column, int row) { return column ^ (row % 4 * 8); }

// One warp's staging buffer in shared memory.
struct alignas(128) SumStage {
  float values[WARP_ROWS][LINE];

  // A thread's first element, without the swizzle. All else follows from it, since there is no register for more.
  DEVICE u32 own_start(u32 lane) const { return shared_address(&values[lane / 4][lane % 4 * 2]); }

  // Adds the first `rows` rows of this warp's part of a product to `target`, which is tensor row `first_row`. `own` is
  // from `own_start`. It also publishes the warp's earlier writes to shared memory.
  DEVICE void add(const float (&product)[LINE / 2], float* target, int first_row, int rows, u32 own) {
    await_stores_read();
    __syncwarp();
    constexpr u32 ROW_BYTES = sizeof(values[0]);
    u32 row = (own - shared_address(this) + first_row * ROW_BYTES) / ROW_BYTES;
    u32 start = own + swizzled_column(0, row & 3) * sizeof(float);
    UNROLL for (int i = 0; i < LINE / 2; i += 2) {
      int group = i / 4;
      u32 address = (start ^ (group % 4 * 32)) + group / 4 * 128 + half_of(i) * 8 * ROW_BYTES;
      store_pair(address, product[i], product[i + 1]);
    }
    publish_shared();
    add_to_global(target, shared_address(this), clamp(rows, 0, WARP_ROWS) * ROW_BYTES);
    commit_stores();
  }
};
