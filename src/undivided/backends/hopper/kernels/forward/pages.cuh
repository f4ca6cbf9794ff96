// A paged cache. TMA loads a block of it in pieces of PIECE rows, none of which straddles two pages.
#pragma once
#include "common/matrix.cuh"

struct Pages {
  FIELDS(Pages)

  // From a key and its sequence to a slot and its page.
  DEVICE Place locate(Place key, bool is_wanted) const {
    const int* entry = table + i64(key.batch) * per_sequence + u32(key.row) / size;
    return {int(u32(key.row) % size), key.head, !is_wanted ? -1 : __ldca(entry)};
  }

  // By a warp, with a piece for each lane. `at` has a block's first key and its sequence, and only the keys from `first`
  // to `end` of the block are wanted.
  DEVICE Place locate_pieces(Place at, int first, int end) const {
    int row = lane_index() * PIECE;
    return locate(at.below(row), first < row + PIECE && row < end);
  }

  // The tensor's batch axis is its pages, so TMA turns a page that does not exist into zeros, whether it is a bad entry
  // of the table or stands for a piece that is not wanted.
  template <bool ONCE, int ROWS, int COLUMNS>
  static DEVICE void load(Matrix<ROWS, COLUMNS>& matrix, const TensorMap& map, Place piece, Barrier& landed) {
    static_assert(ROWS <= WARP * PIECE);
    if (elected()) landed.arrive_expecting(sizeof(matrix));
    else landed.arrive_for_racecheck();
    __syncwarp();
    int row = lane_index() * PIECE;
    if (row < ROWS) {
      UNROLL for (int i = 0; i < matrix.PANELS; ++i)
        load_box<ONCE>(matrix.panel(i) + row * LINE_BYTES, map, i * LINE, piece, landed);
    }
    __syncwarp();
  }
};
