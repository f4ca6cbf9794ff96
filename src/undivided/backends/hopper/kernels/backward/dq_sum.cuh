// The fp32 sum of dQ over the key tiles, in global memory: (batch, heads, panels, seq_q, 64) floats.
//
// A warp's 16 rows of one panel are contiguous there, so one bulk reduction adds them, and its size clips them at the
// end of a sequence. Within a row, groups of 8 floats are swizzled, which keeps the staging free of bank conflicts.
#pragma once
#include "common/matrix.cuh"

constexpr int SUM_PANELS = (DIM + LINE - 1) / LINE;

// A warpgroup's 64 x 64 of a block's dQ: a panel if there are two, and otherwise half of the rows.
DEVICE int dq_panel(int group) { return SUM_PANELS > 1 ? group : 0; }
DEVICE int dq_first_row(int group) { return SUM_PANELS > 1 ? 0 : group * GROUP_ROWS; }

DEVICE int swizzled_column(int column, int row) { return column ^ (row % 4 * 8); }

// One warp's staging buffer in shared memory.
struct alignas(128) SumStage {
  static constexpr u32 ROW_BYTES = LINE * sizeof(float);
  float values[WARP_ROWS][LINE];

  // A thread's first element, without the swizzle. All else follows from it, since there is no register for more.
  DEVICE u32 own_start(u32 lane) const { return shared_address(&values[lane / 4][lane % 4 * 2]); }

  // Takes this warp's part of a product, which starts at tensor row `first_row`. `own` is from `own_start`. It also
  // publishes the warp's earlier writes to shared memory.
  DEVICE void write(const float (&product)[LINE / 2], int first_row, u32 own) {
    u32 row = (own - shared_address(this) + first_row * ROW_BYTES) / ROW_BYTES;
    u32 start = own + swizzled_column(0, row & 3) * sizeof(float);
    UNROLL for (int i = 0; i < LINE / 2; i += 2) {
      int group = i / 4;
      u32 address = (start ^ (group % 4 * 32)) + group / 4 * 128 + half_of(i) * 8 * ROW_BYTES;
      store_pair(address, product[i], product[i + 1]);
    }
    publish_shared();
  }

  // The rows may go on into the next warps' buffers.
  DEVICE void start_adding(float* target, int rows) {
    add_to_global(target, shared_address(this), rows * ROW_BYTES);
    commit_stores();
  }
};

// With ORDERED: the barriers by which a warpgroup's staging buffers go to an adder and back (see ordered_dq.cuh).
struct Handover {
  static constexpr int ADDERS = 2;
  Barrier staged[ADDERS], taken;

  DEVICE void init() {
    for (Barrier& barrier : staged) barrier.init(WARPGROUP / WARP);
    taken.init(1);
  }
  DEVICE void announce_staged(u32 step) { staged[step % ADDERS].arrive(); }
  DEVICE void await_staged(u32 step) { staged[step % ADDERS].wait(step / ADDERS); }
};
