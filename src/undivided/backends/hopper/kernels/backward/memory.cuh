// The argument and the shared memory of backward.cu.
#pragma once
#include "common/bias.cuh"
#include "scores/function.cuh"
#include "backward/bias_gradient.cuh"
#include "backward/background.cuh"
#include "backward/statistics.cuh"

constexpr int GROUPS = 2;
constexpr int TILE_ROWS = GROUPS * GROUP_ROWS;
constexpr int SCORES = BLOCK / 2;  // of a block, in one thread
constexpr bool BACKGROUND = QUEUE_DEPTH > 0;
constexpr bool NEEDS_DS = WANT_DQK || WANT_DBIAS;
// Where results are summed over rows, or over tiles, a row of padding must give zeros.
constexpr bool MIXES_ROWS = FUSED || WANT_DBIAS || ScoreCode::LOADS;
static_assert(!FUSED || BLOCK * SUM_PANELS == TILE_ROWS, "each warpgroup takes 64 x 64 of a block's dQ");
static_assert(!ORDERED || !(BACKGROUND || LISTED), "adders take those warps, and find turns in closed form");
static_assert(!ORDERED || STAGES + 1 <= Board::MOST_STAGES, "an adder lags the consumers");

struct Arguments {
  FIELDS(BackwardArguments)

  DEVICE int heads() const { return BY_KEYS ? heads_per_tile : 1; }
  DEVICE Background<TILE_ROWS> background() const {
    return {pre_post, call.batch, call.schedule, progress, u32(heads())};
  }
  DEVICE int tensor_rows() const { return BY_KEYS ? call.batch.seq_k : call.batch.seq_q; }
  DEVICE int tensor_columns() const { return BY_KEYS ? call.batch.seq_q : call.batch.seq_k; }
};

using Scores = float[SCORES];
using ScoresPartner = Select<PAIRED, Partner<SCORES, 1 + NEEDS_DS>, NoPartner>;  // for S, and dP
using TileRing = Ring<QK_BUFFERS>;
using BackgroundQueue = LoadQueue<BACKGROUND ? QUEUE_DEPTH : 1>;

struct Shared {
  SHARED_BUFFERS  // see shared_memory.py
  Pipe<QK_BUFFERS> qk_tile_pipe[GROUPS];
  Pipe<1> vdo_tile_pipe[GROUPS];
  Pipe<STAGES> qk_block_pipe, vdo_block_pipe;
  Pipe<BIAS_STAGES> bias_pipe[GROUPS];
  Array<Barrier, 2 * BACKGROUND> summed;  // a tile's additions to dQ have landed
  Array<Handover, GROUPS * ORDERED> handovers;
  Barrier landed[3];  // for each loading warp's CleanLoader
  Board board;

  // The pipe in which the statistics travel has a second writer.
  DEVICE void init() {
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      qk_tile_pipe[group].init(1, FUSED ? GROUPS : 1);
      vdo_tile_pipe[group].init(BY_KEYS ? 1 : 2, 1);
      if (BIAS_BITS) bias_pipe[group].init(1, 1);
    }
    qk_block_pipe.init(BY_KEYS ? 2 : 1, GROUPS);
    vdo_block_pipe.init(1, GROUPS);
    UNROLL for (int i = 0; i < 2 * BACKGROUND; ++i) summed[i].init(GROUPS * WARPGROUP / WARP);
    UNROLL for (int i = 0; i < GROUPS * ORDERED; ++i) handovers[i].init();
    for (Barrier& barrier : landed) barrier.init(1);
    board.init();
    ScoresPartner::init(*this);
    fence_shared_for_async();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the barriers and the board exceed their allowance");
