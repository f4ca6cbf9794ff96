// A paged cache. TMA loads a block of it in pieces of PIECE rows, none of which straddles two pages.
#pragma once
#include "common/matrix.cuh"
#include "topk/lists.cuh"

struct Pages { FIELDS(Pages) };

// Finds a lane's row in block after block. Blocks usually come from the last to the first, so it reads the table one
// block ahead. That read would otherwise queue behind the copies of the block before.
//
// With INDEXED, a list takes the place of a sequence, and its row of `lists` that of the pages.
class PageReader {
 public:
  DEVICE PageReader(const Pages& pages, const ListTable& lists, int keys, int width)
      : pages(pages), lists(lists), keys(keys), width(width) {}

  // From a block's first key and its sequence to the row's slot and page, which is -1 unless it is wanted.
  DEVICE Place locate(Place block, int row, bool is_wanted) {
    if (uniform(block.row != ahead_row || block.batch != ahead_sequence)) read(block.row + row, block.batch);
    Place place = {slot, block.head, is_wanted ? page : -1};
    if constexpr (INDEXED) place = place.batch < 0 ? place : lists.place(page, block.head).below(slot);
    ahead_row = block.row - width, ahead_sequence = block.batch;
    read(ahead_row + row, block.batch);
    return place;
  }

 private:
  const Pages& pages;
  const ListTable& lists;
  const int keys, width;
  int ahead_row = 0, ahead_sequence = -2;
  int slot = 0, page = -1;

  DEVICE void read(u32 key, int sequence) {
    if constexpr (INDEXED) {
      slot = key % lists.piece;
      page = -1;
      load_if(key < keys, lists.pieces + i64(sequence) * lists.width + key / lists.piece, page);
    } else {
      slot = key % pages.size;
      page = -1;
      const int* entry = pages.table + i64(sequence) * pages.per_sequence + key / pages.size;
      load_if(key < keys && u32(sequence) < pages.sequences, entry, page);
    }
  }
};

// By a warp, with a piece for each lane. The tensor's batch axis is its pages, so TMA turns a page that does not exist
// into zeros, whether it is a bad entry of the table or stands for a piece that is not wanted.
template <bool ONCE, int ROWS, int COLUMNS>
DEVICE void load_pieces(Matrix<ROWS, COLUMNS>& matrix, const TensorMap& map, Place piece, Barrier& landed) {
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
