// The warpgroups' shapes, the argument and the shared memory of forward.cu.
#pragma once
#include "common/bias.cuh"
#include "scores/function.cuh"
#include "forward/rounded_sums.cuh"

constexpr int ROW_GROUPS = BLOCK_Q / GROUP_ROWS;
constexpr int GROUPS = ROW_GROUPS * HALVES;  // of consumers
constexpr int OUT_DIM = DIM_V / HALVES;      // columns of one warpgroup's output
constexpr int TILE_SPAN = ROW_GROUPS * GROUP_SPAN;
constexpr int DEPTH = FP8_MMA || FP8_QK ? DIM / 2 : DIM;  // of Q and K; two FP8 numbers take the place of an element
constexpr bool WIDENS_K = FP8_CACHE && !FP8_QK, WIDENS_V = FP8_CACHE && !V_IN_K;
constexpr bool HAS_LOADERS = GATHERS || FP8_CACHE;  // a warpgroup that gathers or widens
static_assert(!V_IN_K || DIM_V <= ceil_div(DIM, LINE) * LINE);
static_assert(HALVES == 1 ? !V_IN_K : ROW_GROUPS == 1);
static_assert(!(STAGED && BIAS_BITS), "warp 3 cannot wait for both");

struct Arguments { FIELDS(ForwardArguments) };

using ScoresPartner = Select<PAIRED, Partner<BLOCK_K / 2, 1>, NoPartner>;

struct Shared {
  SHARED_BUFFERS  // q, k, v, bias, ones, fp8_k, fp8_v, p, inboxes and score_values: see shared_memory.py
  Pipe<Q_BUFFERS> q_pipe[ROW_GROUPS];
  Pipe<STAGES> k_pipe, v_pipe;
  Pipe<FP8_STAGES> fp8_k_pipe, fp8_v_pipe;
  Array<Barrier, GATHERS * 2 * STAGES> gathered;  // for K and then V: see gather.cuh
  Pipe<1> p_pipe;
  Pipe<BIAS_STAGES> bias_pipe[GROUPS];
  Barrier landed;  // for the CleanLoader of V
  Board board;

  DEVICE void init() {
    UNROLL for (int group = 0; group < ROW_GROUPS; ++group) {
      q_pipe[group].init(1, 1);
      if (BIAS_BITS) bias_pipe[group].init(1, 1);
    }
    constexpr int WARPS = WARPGROUP / WARP;
    k_pipe.init(WIDENS_K && !GATHERS ? WARPS : 1, V_IN_K ? GROUPS : ROW_GROUPS);
    v_pipe.init(WIDENS_V && !GATHERS ? WARPS : 1, GROUPS);
    if (WIDENS_K && !GATHERS) fp8_k_pipe.init(1, 1);
    if (WIDENS_V && !GATHERS) fp8_v_pipe.init(1, 1);
    if constexpr (GATHERS) {
      UNROLL for (int i = 0; i < 2 * STAGES; ++i)
        gathered[i].init(WARPS * ((i < STAGES ? WIDENS_K : WIDENS_V) ? 1 : Barrier::COPYING_WARP));
    }
    if (HALVES > 1) p_pipe.init(WARPS, 1);
    landed.init(1);
    board.init();
    ScoresPartner::init(*this);
    fence_shared_for_async();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the barriers and the board exceed their allowance");

using QueryRing = Ring<Q_BUFFERS>;
