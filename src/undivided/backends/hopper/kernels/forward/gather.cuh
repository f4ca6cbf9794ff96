// With GATHERS, the loading warpgroup takes TMA's place and copies K and V row by row. So a row may lie anywhere, as in
// the smallest pages, or under `indices`. Rows that are not wanted become zeros. In FP8, the thread that copied a piece
// also widens it, so the stages need no barriers.
#pragma once
#include "forward/widening.cuh"

// Each of the lanes that share rows has the place of one of them, with a negative batch if it is not wanted.
template <class Block> DEVICE void start_gathering(Block& block, const Rows& source, Place place, const Pieces& own) {
  u64 own_row = place.batch < 0 ? 0 : u64(source.at(place));
  UNROLL for (int i = 0; i < Pieces::ROWS; ++i) {
    u64 row = __shfl_sync(ALL_LANES, own_row, i, Pieces::LANES);
    UNROLL for (int j = 0; j < Pieces::per_row(2 * Block::BREADTH); ++j) {
      bool exists = row && own.byte(j) < 2 * int(source.dim);
      start_gather(own.in(block, i, j), row + own.byte(0) + 16 * Pieces::LANES * j, exists);
    }
  }
}

class Gatherer {
 public:
  DEVICE Gatherer(const Arguments& arguments, Shared& shared) : arguments(arguments), shared(shared) {}

  DEVICE void run() {
    static_assert(!GATHERS || !FP8_CACHE || FP8_STAGES <= STAGES);
    static_assert(!GATHERS || !WIDENS_K || FP8_STAGES + STAGES <= Board::MOST_STAGES);
    const Call& call = arguments.call;
    PageReader pages(call.pages, call.table, call.batch.seq_k, BLOCK_K);
    int row = own.row(own.thread % Pieces::LANES % Pieces::ROWS);
    bool leads = uniform(own.thread < WARP);
    stream_blocks<BLOCK_K, STAGES>(shared.board, 1, leads, [&](Streamed rows, Ring<STAGES> ring) {
      Place place = pages.locate(rows.at, row, rows.first <= row && row < rows.end);
      if (!INDEXED && place.batch >= call.pages.count) place.batch = -1;
      if (leads) rows.warm_mask<BLOCK_Q, BLOCK_K, false>(call, shared.board);
      if (WIDENS_K) {
        finish_k();
        if (V_IN_K) shared.k_pipe.await_free(ring);
        start_gathering(narrow_k(shared, count), arguments.k_rows, place, own);
        commit_copies();
      }
      if (WIDENS_V) {
        finish_v();
        start_gathering(narrow_v(shared, count), arguments.v_rows, place, own);
        commit_copies();
      }
      if (!WIDENS_K) copy(shared.k[ring.slot], shared.k_pipe, ring, gathered_k(ring), arguments.k_rows, place);
      if (!FP8_CACHE && !V_IN_K)
        copy(shared.v[ring.slot], shared.v_pipe, ring, gathered_v(ring), arguments.v_rows, place);
      ++count;
    });
    // Empty groups keep the count of those in flight right.
    ROLLED for (int i = 0; i < FP8_CACHE * FP8_STAGES; ++i, ++count) {
      if (WIDENS_K) finish_k(), commit_copies();
      if (WIDENS_V) finish_v(), commit_copies();
    }
    await_copies<0>();
  }

 private:
  static constexpr int LATER_GROUPS = FP8_CACHE ? (WIDENS_K + WIDENS_V) * FP8_STAGES - 1 : 0;

  const Arguments& arguments;
  Shared& shared;
  const Pieces own;
  u32 count = 0;  // of the block whose copies start next

  DEVICE Barrier& gathered_k(Ring<STAGES> ring) const { return shared.gathered[ring.slot]; }
  DEVICE Barrier& gathered_v(Ring<STAGES> ring) const { return shared.gathered[STAGES + ring.slot]; }

  template <class Block>
  DEVICE void copy(Block& block, Pipe<STAGES>& pipe, Ring<STAGES> ring, Barrier& gathered, const Rows& source,
                   Place place) const {
    pipe.await_free(ring);
    start_gathering(block, source, place, own);
    gathered.arrive_after_copies();
  }

  // These two widen the block whose stage the next copies need.
  DEVICE void finish_k() const {
    if (count < FP8_STAGES) return;
    await_committed_copies<LATER_GROUPS>();
    widen_k(shared, count - FP8_STAGES, own);
    __syncwarp();
    gathered_k(Ring<STAGES>::at(count - FP8_STAGES)).arrive();
  }
  DEVICE void finish_v() const {
    if (count < FP8_STAGES) return;
    await_committed_copies<LATER_GROUPS>();
    widen_v(shared, count - FP8_STAGES, own);
    __syncwarp();
    gathered_v(Ring<STAGES>::at(count - FP8_STAGES)).arrive();
  }
};
