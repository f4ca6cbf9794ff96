// With FP8_CACHE, the loading warpgroup widens blocks to 16 bits. They wait for that in FP8_STAGES stages of their own.
// With V_IN_K there is no room for those, and a block lands in the last panels of its own place in the ring.
#pragma once
#include "forward/pieces.cuh"

template <int COLUMNS> using Narrow = Matrix<BLOCK_K, COLUMNS / 2>;

// Where the CTA's `count`th block waits.
DEVICE Narrow<DIM>& narrow_k(Shared& shared, u32 count) {
  constexpr int SKIPPED = Matrix<BLOCK_K, DEPTH>::PANELS - Narrow<DIM>::PANELS;
  if constexpr (V_IN_K) return reinterpret_cast<Narrow<DIM>&>(shared.k[count % STAGES].elements[SKIPPED]);
  else return shared.fp8_k[count % FP8_STAGES];
}
DEVICE Narrow<DIM_V>& narrow_v(Shared& shared, u32 count) { return shared.fp8_v[count % FP8_STAGES]; }

// A row is widened from its start, by lanes of one warp. So in place it overwrites only what they have read.
template <bool TO_F16, class Target, class Source>
DEVICE void widen(Target& target, const Source& source, const Pieces& own) {
  constexpr int COLUMNS = Target::BREADTH;
  constexpr int PER_ROW = Pieces::per_row(COLUMNS), PIECES = Pieces::ROWS * PER_ROW, AT_ONCE = 4;
  constexpr int BREADTH = ceil_div(COLUMNS, LINE) * LINE;
  UNROLL for (int first = 0; first < PIECES; first += AT_ONCE) {
    uint4 loaded[AT_ONCE];
    UNROLL for (int n = first; n < min(first + AT_ONCE, PIECES); ++n)
      loaded[n - first] = load_vector(own.in(source, n / PER_ROW, n % PER_ROW));
    if (V_IN_K) __syncwarp();
    UNROLL for (int n = first; n < min(first + AT_ONCE, PIECES); ++n) {
      if (PER_ROW * Pieces::LANES * 16 > BREADTH && own.byte(n % PER_ROW) >= BREADTH) continue;
      u32 address = own.in<2>(target, n / PER_ROW, n % PER_ROW);
      uint4 x = loaded[n - first];
      store_vector(address, widen_fp8<TO_F16>(x.x, x.y));
      store_vector(address ^ 16, widen_fp8<TO_F16>(x.z, x.w));
    }
  }
}

// These two wait for the block's place in the ring.
DEVICE void widen_k(Shared& shared, u32 count, const Pieces& own) {
  if (!V_IN_K) shared.k_pipe.await_free(Ring<STAGES>::at(count));
  if constexpr (WIDENS_K) widen<DTYPE[0] != 'b'>(shared.k[count % STAGES], narrow_k(shared, count), own);
}
DEVICE void widen_v(Shared& shared, u32 count, const Pieces& own) {
  shared.v_pipe.await_free(Ring<STAGES>::at(count));
  if constexpr (WIDENS_V) widen<true>(shared.v[count % STAGES], narrow_v(shared, count), own);
}

// The loading warpgroup's loop, where TMA fills the stages.
DEVICE void widen_blocks(Shared& shared) {
  static_assert(GATHERS || !WIDENS_K || V_IN_K || FP8_STAGES + STAGES <= Board::MOST_STAGES);
  static_assert(GATHERS || !(FP8_CACHE && V_IN_K) || FP8_STAGES == STAGES);
  Pieces own;
  u32 count = 0;
  stream_blocks<BLOCK_K, FP8_STAGES>(shared.board, 1, false, [&](Streamed, Ring<FP8_STAGES> ring) {
    auto pass_on = [&](Pipe<FP8_STAGES>& from, auto widen_block, Pipe<STAGES>& to) {
      from.await_full(ring);
      widen_block();
      publish_shared();
      to.full[count % STAGES].arrive();
      if (!V_IN_K) from.release(ring);  // or else the consumers free its place
    };
    if (WIDENS_K) pass_on(shared.fp8_k_pipe, [&] { widen_k(shared, count, own); }, shared.k_pipe);
    if (WIDENS_V) pass_on(shared.fp8_v_pipe, [&] { widen_v(shared, count, own); }, shared.v_pipe);
    ++count;
  });
}
