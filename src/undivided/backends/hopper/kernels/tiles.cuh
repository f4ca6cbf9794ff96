// A tile is the rows that a CTA keeps, and the list of blocks of columns that they see. Rows are queries and columns
// keys, or with BY_KEYS the other way round. Producer warps walk the list from its last block to its first.
#pragma once
#include "masking.cuh"
#include "schedule.cuh"

struct Tile {
  int blocks;
  FullBlocks full;
  Band band;
  Place rows, columns;  // of the first of each
  int rows_to_write;    // from the first row to the end of its sequence's padding
};

// A tile that sees nothing gets one hidden block beyond the tensor's end, which costs no memory traffic.
// With BY_KEYS, a job's head stands for `heads` query heads in a row.
template <int ROWS, int WIDTH, bool BY_KEYS> DEVICE void plan(Tile& tile, const Batch& batch, Job job, int heads = 1) {
  Sequence sequence(batch, job.sequence);
  Span row_span = BY_KEYS ? sequence.keys : sequence.queries;
  Span column_span = BY_KEYS ? sequence.queries : sequence.keys;
  Band whole = BY_KEYS
      ? Band{1 - sequence.upper, 1 - sequence.lower, sequence.k_start, sequence.k_length, 0, sequence.q_length}
      : Band{sequence.lower, sequence.upper, 0, sequence.q_length, sequence.k_start, sequence.k_length};

  // Under a causal mask, late queries and early keys are the dearest.
  int row = (BY_KEYS ? job.tiles - 1 - job.rank : job.rank) * ROWS;
  int first_row = max(whole.first_row, row);
  int end_row = min(whole.end_row, row + ROWS);
  int first = max(whole.first_column, first_row + whole.lower);
  int end = min(whole.end_column, end_row - 1 + whole.upper);
  bool empty = end_row <= first_row || end <= first;

  tile.blocks = empty ? 1 : ceil_div(end - first, WIDTH);
  tile.band = {row + whole.lower - first, row + whole.upper - first, first_row - row, end_row - row,
               0, empty ? 0 : whole.end_column - first};
  tile.full = full_blocks<WIDTH>(tile.band);
  int column = empty ? (BY_KEYS ? batch.seq_q : batch.seq_k) : column_span.first + first;
  int query_head = job.head * heads;
  int kv_head = u32(query_head) / batch.group;
  tile.rows = {row_span.first + row, BY_KEYS ? kv_head : query_head, sequence.batch};
  tile.columns = {column, BY_KEYS ? query_head : kv_head, sequence.batch};
  tile.rows_to_write = row_span.count - row;
}

// The barriers of a ring of buffers. `full` ends a phase when a buffer is loaded, `free` when its readers are done.
template <int SLOTS> struct Pipe {
  Barrier full[SLOTS], free[SLOTS];

  DEVICE void init(int writers, int reading_groups) {
    UNROLL for (int i = 0; i < SLOTS; ++i) {
      full[i].init(writers);
      free[i].init(reading_groups * WARPGROUP / WARP);
    }
  }
  DEVICE void await_full(Ring<SLOTS> ring) { full[ring.slot].wait(ring.phase); }
  DEVICE void await_free(Ring<SLOTS> ring) { free[ring.slot].wait(ring.phase - 1); }
  DEVICE void release(Ring<SLOTS> ring, bool really = true) { free[ring.slot].arrive(really); }
};

// Loads rows that may reach beyond a sequence, and zeroes those: TMA clips only at the end of a tensor, and even a
// weight of 0 would let a NaN through. One warp uses it, with a barrier of its own.
struct CleanLoader {
  Barrier& landed;
  u32 phase = 0;

  template <int ROWS, int COLUMNS>
  DEVICE void load(Matrix<ROWS, COLUMNS>& matrix, const TensorMap& map, Place at, Barrier& full, int first, int end,
                   int tensor_rows) {
    bool dirty = uniform(first > 0 || (end < ROWS && at.row + end < tensor_rows));
    matrix.load(map, at, dirty ? landed : full);
    if (!dirty) return;
    landed.wait(phase++);
    matrix.zero_rows(0, min(first, ROWS));
    matrix.zero_rows(max(end, 0), ROWS);
    full.arrive();
  }
};

// Calls visit(place, rows, ring) for each block of each of the CTA's tiles, and each of `heads` heads. `rows`
// counts from the block's first to the end of its sequence. One warp, the one that `asks`, keeps the planner busy.
template <int WIDTH, int SLOTS, class Visit> DEVICE void for_each_block(Board<Tile>& board, bool asks, int heads, Visit visit) {
  constexpr int NOTICE = 2;  // blocks of work that hide the planning of the next tile and the load of its rows
  static_assert(SLOTS + 4 <= Board<Tile>::SLOTS, "the slowest warp lags the planner by up to SLOTS + 4 tiles");
  Ring<SLOTS> ring;
  for (u32 index = 0;; ++index) {
    const Tile& tile = board.await(index);
    int blocks = uniform(tile.blocks);
    if (!blocks) return;
    ROLLED for (int block = blocks - 1; block >= 0; --block) {
      if (asks) board.wanted.arrive(block == min(blocks - 1, NOTICE));
      ROLLED for (int head = 0; head < heads; ++head, ring.advance()) {
        Place at = {tile.columns.row + block * WIDTH, tile.columns.head + head, tile.columns.batch};
        visit(at, tile.band.end_column - block * WIDTH, ring);
      }
    }
  }
}
