// With GATHERS, one more warpgroup takes TMA's place and loads K and V row by row, in pieces of 16 bytes. So a row may
// lie anywhere, as in the smallest pages, and may be widened from FP8 on its way. Rows that are not wanted become zeros.
//
// A piece that is to be widened waits in a stage, FP8_STAGES blocks deep. The thread that copied it there also widens
// it, so the stages need no barriers. With V_IN_K there is no room for a stage, and a piece is widened where it lands.
#pragma once
#include "forward/memory.cuh"

// A thread's pieces of a block of rows that have so many bytes. With four lanes to a row, the stores of widened pieces
// fall on different banks.
template <int BYTES> struct Pieces {
  static constexpr int LANES = FP8_CACHE && BLOCK_K >= 32 ? 4 : 8;  // that share a row
  static constexpr int ROW_STEP = WARPGROUP / LANES;
  static constexpr int ROWS = BLOCK_K / ROW_STEP;
  static constexpr int PER_ROW = ceil_div(BYTES, 16 * LANES);
  static_assert(!GATHERS || (BLOCK_K % ROW_STEP == 0 && ROWS <= LANES));

  const u32 thread;  // in the warpgroup

  DEVICE int row(int i) const { return thread / LANES + i * ROW_STEP; }
  DEVICE int byte(int j) const { return 16 * (thread % LANES + j * LANES); }

  // Each of the lanes that share rows has the address of one of them in `own_row`, or null. Starts to copy piece j of
  // row i to target(i, j).
  template <class Target> DEVICE void copy(const Element* own_row, int real_bytes, Target target) const {
    UNROLL for (int i = 0; i < ROWS; ++i) {
      u64 source = __shfl_sync(ALL_LANES, u64(own_row), i, LANES);
      UNROLL for (int j = 0; j < PER_ROW; ++j)
        start_gather(target(i, j), source + byte(0) + 16 * LANES * j, source != 0 && byte(j) < real_bytes);
    }
  }
};

// The way of K or V, of COLUMNS elements in shared memory, into its ring.
template <int COLUMNS, bool WIDENS, bool TO_F16> class Gathered {
 public:
  using Block = Matrix<BLOCK_K, COLUMNS>;

  DEVICE Gathered(const Rows& source, Block* blocks, Pipe<STAGES>& pipe, Barrier* gathered, const void* stages,
                  u32 thread)
      : source(source), blocks(blocks), pipe(pipe), gathered(gathered), stages(shared_address(stages)), pieces{thread} {}

  // For the block that is the CTA's `count`th. `own` is this lane's row, with a negative batch if it is not wanted.
  DEVICE void start(u32 count, Place own) const {
    const Element* row = own.batch < 0 ? nullptr : source.at(own);
    auto ring = Ring<STAGES>::at(count);
    if constexpr (WIDENS) {
      if (V_IN_K) pipe.await_free(ring);
      u32 first = V_IN_K ? widened(ring) : staged(count);
      pieces.copy(row, 2 * source.dim, [&](int i, int j) { return waiting(first, i, j); });
      commit_copies();
    } else {
      u32 first = blocks[ring.slot].address(pieces.row(0), pieces.byte(0) / 2);
      pipe.await_free(ring);
      pieces.copy(row, 2 * source.dim, [&](int i, int j) { return moved(first, i, j * Own::LANES * 8); });
      gathered[ring.slot].arrive_after_copies();
    }
  }

  // Into L2, where the ring is too short to keep memory busy.
  DEVICE void prefetch(Place own) const {
    if (own.batch >= 0) prefetch_bytes(source.at(own), 2 * source.dim);
  }

  // Widens a block, once no more than PENDING groups of copies that were started later are in flight.
  template <int PENDING> DEVICE void finish(u32 count) const {
    if constexpr (WIDENS) {
      auto ring = Ring<STAGES>::at(count);
      u32 to = widened(ring), from = V_IN_K ? to : staged(count);
      await_committed_copies<PENDING>();
      if (!V_IN_K) pipe.await_free(ring);
      UNROLL for (int first = 0; first < PIECES; first += AT_ONCE) {
        uint4 loaded[AT_ONCE];
        UNROLL for (int n = first; n < min(first + AT_ONCE, PIECES); ++n)
          loaded[n - first] = load_vector(waiting(from, n / Own::PER_ROW, n % Own::PER_ROW));
        UNROLL for (int n = first; n < min(first + AT_ONCE, PIECES); ++n) {
          int j = n % Own::PER_ROW;
          if (Own::PER_ROW * Own::LANES * 16 > Block::PANELS * LINE && pieces.byte(j) >= Block::PANELS * LINE) continue;
          uint4 x = loaded[n - first];
          store_vector(moved(to, n / Own::PER_ROW, j * Own::LANES * 16), widen_fp8<TO_F16>(x.x, x.y));
          store_vector(moved(to ^ 16, n / Own::PER_ROW, j * Own::LANES * 16), widen_fp8<TO_F16>(x.z, x.w));
        }
      }
      __syncwarp();
      gathered[ring.slot].arrive();
    }
  }

 private:
  using Own = Pieces<WIDENS ? COLUMNS : 2 * COLUMNS>;
  static constexpr int PIECES = Own::ROWS * Own::PER_ROW;
  static constexpr int AT_ONCE = 4;

  const Rows& source;
  Block* const blocks;
  Pipe<STAGES>& pipe;
  Barrier* const gathered;
  const u32 stages;
  const Own pieces;

  static_assert(!(WIDENS && V_IN_K) || (Own::LANES == 4 && FP8_STAGES == 1));

  // These two give the address of this thread's first piece.
  DEVICE u32 widened(Ring<STAGES> ring) const { return blocks[ring.slot].address(pieces.row(0), pieces.byte(0)); }
  DEVICE u32 staged(u32 count) const { return stages + count % FP8_STAGES * PIECES * 16 * WARPGROUP + 16 * pieces.thread; }

  // From there to where piece j of its row i waits.
  static DEVICE u32 waiting(u32 first, int i, int j) {
    return V_IN_K ? moved(first, i, j * LINE) : first + (i * Own::PER_ROW + j) * 16 * WARPGROUP;
  }

  // From this thread's first piece in a block to its row i, and so many columns further.
  static DEVICE u32 moved(u32 first, int i, int columns) {
    return Block::along(first, columns / 16) + i * Own::ROW_STEP * LINE_BYTES;
  }
};

DEVICE void gather_blocks(const Arguments& arguments, Shared& shared) {
  // Together with the ring, the stages decide how far the consumers may lag behind.
  static_assert(!FP8_CACHE || (FP8_STAGES + STAGES <= Board::MOST_STAGES + 1 && FP8_STAGES <= STAGES + 1));
  constexpr int PENDING = (WIDENS_K + WIDENS_V) * FP8_STAGES - 1;
  const Call& call = arguments.call;
  u32 thread = held(threadIdx.x % WARPGROUP);
  Gathered<DEPTH, WIDENS_K, DTYPE[0] != 'b'> k(arguments.k_rows, shared.k, shared.k_pipe, &shared.gathered[0],
                                               &shared.fp8_k, thread);
  auto* values = reinterpret_cast<Matrix<BLOCK_K, DIM_V>*>(&shared.v);
  Gathered<DIM_V, WIDENS_V, true> v(arguments.v_rows, values, shared.v_pipe, &shared.gathered[STAGES], &shared.fp8_v, thread);
  Pieces<0> pieces{thread};
  int own_row = pieces.row(thread % pieces.LANES % pieces.ROWS);
  bool leads = uniform(thread < WARP);
  u32 count = 0;
  stream_blocks<BLOCK_K, STAGES>(shared.board, 1, leads, [&](Streamed rows, Ring<STAGES>) {
    bool is_wanted = rows.first <= own_row && own_row < rows.end;
    Place own = rows.at.below(own_row);
    if (PIECE) own = call.pages.locate(own, is_wanted);
    // The table's entry is looked at as late as possible.
    auto checked = [&] { return is_wanted && !(PIECE && own.batch >= call.pages.count) ? own : Place{0, 0, -1}; };
    if (V_IN_K && thread % pieces.LANES < pieces.ROWS) k.prefetch(checked());
    __syncwarp();
    bool is_full = FP8_CACHE && count >= FP8_STAGES;
    if (is_full) k.template finish<PENDING>(count - FP8_STAGES);
    if (is_full && !WIDENS_K) v.template finish<PENDING>(count - FP8_STAGES);
    own = checked();
    if (leads) rows.warm_mask<BLOCK_Q, BLOCK_K, false>(call, shared.board);
    if (WIDENS_K || !WIDENS_V) k.start(count, own);
    if (is_full && WIDENS_K) v.template finish<PENDING>(count - FP8_STAGES);
    if (!V_IN_K) v.start(count, own);
    if (!WIDENS_K && WIDENS_V) k.start(count, own);  // it waits for the consumers, and V must not
    ++count;
  });
  // Empty groups keep the count of those in flight right.
  ROLLED for (int left = FP8_CACHE * FP8_STAGES; left > 0; --left) {
    if (count >= left) k.template finish<PENDING>(count - left);
    if (WIDENS_K) commit_copies();
    if (count >= left) v.template finish<PENDING>(count - left);
    if (WIDENS_V) commit_copies();
  }
  await_copies<0>();
}
