// A consumer warpgroup's dK, dV or dQ, which it sums in registers over the blocks of a tile.
#pragma once
#include "backward/memory.cuh"

// P or dS in 16 bits, as the left operand of a product.
struct Operand { u32 pairs[SCORES / 2]; };

template <int COLUMNS> class Accumulator {
 public:
  static DEVICE Operand operand(const Scores& values) {
    Operand rounded;
    round_to_operand(rounded.pairs, values);
    return rounded;
  }

  // Starts sum = left block, or adds that to it.
  template <class Block> DEVICE void start(const Operand& left, const Block& block, bool add) {
    start_product(sum, left.pairs, block, add);
  }

  // Waits for that product, which PENDING others follow, and releases its block.
  template <int PENDING> DEVICE void finish(Pipe<STAGES>& pipe, Ring<STAGES> ring) {
    mma_wait<PENDING>(sum);
    pipe.release(ring);
  }

  // For the warpgroup whose rows start at `first`.
  DEVICE void write(const Rows& tensor, float factor, const Tile& tile, int first) {
    zero_rows_if(sum, {!tile.band.has_row(first + fragment_row(0)), !tile.band.has_row(first + fragment_row(1))});
    Place at = tile.rows.below(first);
    if (BY_KEYS) at.head = tile.result_head;
    auto pair = [&](int i) { return round_pair(sum[2 * i] * factor, sum[2 * i + 1] * factor); };
    tensor.from_column(rank_in_pair() * COLUMNS).write<COLUMNS>(pair, own_rows(at, tile.rows_to_write - first));
  }

 private:
  float sum[COLUMNS / 2] = {};  // these zeros are never read, but NVRTC 12.8 serialises all products without them
};

// For a gradient that another pass computes.
struct NoAccumulator {
  static DEVICE Operand operand(const Scores&) { return {}; }
  template <class Block> DEVICE void start(const Operand&, const Block&, bool) {}
  template <int PENDING> DEVICE void finish(Pipe<STAGES>&, Ring<STAGES>) {}
  DEVICE void write(const Rows&, float, const Tile&, int) {}
};
