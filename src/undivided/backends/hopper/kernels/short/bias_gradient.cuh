// The gradient of a bias with an entry for each query and key, which is dS before the softcap's derivative. What no
// step reaches must be zero beforehand.
#pragma once
#include "short/scorer.cuh"

// For the warp whose queries start at `query`.
class ShortBiasGradient {
 public:
  DEVICE ShortBiasGradient(const ShortBias& gradient, const ShortCall& call, int sequence, int head, int query)
      : keys(call.batch.seq_k), rows(call.batch.seq_q - query),
        first(DBIAS ? gradient.plane<SIZE>(sequence, head) + query * gradient.query_stride * SIZE : nullptr) {}

  // For the 16 keys from `key`.
  DEVICE void add(const float (&ds)[8], int key) const {
    if (SUMS_DBIAS) add_to_sum(ds, key);
    else store(ds, key);
  }

 private:
  static constexpr int SIZE = SUMS_DBIAS ? 4 : BIAS_BITS / 8;
  const int keys, rows;
  char* const first;

  // Where sequences or heads share the bias, L2 adds. The sum is of floats, and each square of 16 x 16 lies as its
  // threads hold it, so that an instruction covers whole lines: (half of the keys, lane, element).
  DEVICE void add_to_sum(const float (&ds)[8], int key) const {
    float* square = reinterpret_cast<float*>(first) + key * WARP_ROWS + 4 * lane_index();
    add_four(square, ds);
    add_four(square + 4 * WARP, ds + 4);
  }

  // Otherwise this is the contiguous gradient itself.
  DEVICE void store(const float (&ds)[8], int key) const {
    UNROLL for (int i = 0; i < 8; ++i) {
      int row = lane_index() / 4 + 8 * half_of(i), column = key + lane_index() % 4 * 2 + column_of(i);
      char* target = first + (i64(row) * keys + column) * SIZE;
      bool exists = (row < rows) & (column < keys);
      if (BIAS_BITS == 32) store_if(exists, reinterpret_cast<float*>(target), ds[i]);
      else if (exists) *reinterpret_cast<Element*>(target) = round_pair(ds[i], 0);
    }
  }
};
