// The warps of forward.cu that move data.
#pragma once
#include "forward/widening.cuh"
#include "schedule/planner.cuh"

// For the CTA's `count`th block: see shared_values.cuh.
template <class Memory> DEVICE void share_score_values(const Call& call, Memory& shared, Streamed rows, u32 count) {
  if constexpr (PRODUCER_SHARES) {
    const Tile& tile = rows.tile;
    int p = wrapping_add(tile.row, tile.offset), j = tile.column + rows.block.index * BLOCK_K;
    float gain = FUNCTION_TAKES_GAIN ? call.scoring.gain : 1;
    BlockPairs<false> block = {{call.score_arguments, tile.sequence, tile.rows.head, p, j, gain}};
    shared.score_values[count % VALUE_STAGES].fill(block, 0, lane_index());
  }
}

// Streams K or V into block_of(slot), which is free when `from` says so. What the output sums over must be CLEAN. Keys
// need not be: their scores are replaced.
template <bool CLEAN, int SLOTS, class BlockOf, class From>
DEVICE void stream(const Call& call, Shared& shared, const TensorMap& map, BlockOf block_of, From& from,
                   Pipe<SLOTS>& to, bool leads) {
  CleanLoader loader{shared.landed, PIECE ? 0x7fffffff : call.batch.seq_k};
  PageReader pages(call.pages, call.table, call.batch.seq_k, BLOCK_K);
  u32 count = 0;
  stream_blocks<BLOCK_K, SLOTS>(shared.board, 1, leads, [&](Streamed rows, Ring<SLOTS> ring) {
    auto& block = block_of(ring.slot);
    int row = lane_index() * PIECE;
    Place piece = PIECE ? pages.locate(rows.at, row, rows.first < row + PIECE && row < rows.end) : Place{};
    auto start = [&](Barrier& landed) {
      if constexpr (PIECE) load_pieces<READS_ONCE>(block, map, piece, landed);
      else block.template load_whole<READS_ONCE>(map, rows.at, landed);
    };
    if (FP8_MMA && !leads) rows.at.row = u32(rows.at.row) / BLOCK_K * DIM_V;  // see fp8_values.cu
    if (leads) rows.warm_mask<BLOCK_Q, BLOCK_K, false>(call, shared.board);
    if (leads) share_score_values(call, shared, rows, count++);
    from.await_free(ring);
    if constexpr (CLEAN) loader.load_by(start, block, rows.at.row, rows.first, rows.end, to.full[ring.slot]);
    else start(to.full[ring.slot]);
  });
}

// The tensor cores may read what ordinary copies and stores wrote only after a fence. That waits for all its warp's
// copies, and would hold up the products of a consumer, so a warp with nothing else to do makes it.
DEVICE void pass_on_gathered(Shared& shared, Barrier* gathered, Pipe<STAGES>& pipe) {
  stream_blocks<BLOCK_K, STAGES>(shared.board, 1, false, [&](Streamed, Ring<STAGES> ring) {
    gathered[ring.slot].wait(ring.phase);
    publish_shared();
    pipe.full[ring.slot].arrive();
  });
}

DEVICE void stream_keys(const Arguments& arguments, Shared& shared) {
  auto to_ring = [&](auto slot) -> auto& { return shared.k[slot]; };
  auto to_stage = [&](auto slot) -> auto& { return narrow_k(shared, slot); };
  auto& fp8_pipe = shared.fp8_k_pipe;
  const Call& call = arguments.call;
  if constexpr (GATHERS) pass_on_gathered(shared, &shared.gathered[0], shared.k_pipe);
  else if constexpr (!WIDENS_K) stream<V_IN_K>(call, shared, arguments.k, to_ring, shared.k_pipe, shared.k_pipe, true);
  else if constexpr (V_IN_K) stream<true>(call, shared, arguments.k, to_stage, shared.k_pipe, fp8_pipe, true);
  else stream<false>(call, shared, arguments.k, to_stage, fp8_pipe, fp8_pipe, true);
}

DEVICE void stream_values(const Arguments& arguments, Shared& shared) {
  auto to_ring = [&](auto slot) -> auto& { return shared.v[slot]; };
  auto to_stage = [&](auto slot) -> auto& { return narrow_v(shared, slot); };
  auto& fp8_pipe = shared.fp8_v_pipe;
  const Call& call = arguments.call;
  if constexpr (V_IN_K) return;
  else if constexpr (GATHERS) pass_on_gathered(shared, &shared.gathered[STAGES], shared.v_pipe);
  else if constexpr (WIDENS_V) stream<true>(call, shared, arguments.v, to_stage, fp8_pipe, fp8_pipe, false);
  else stream<!FP8_MMA>(call, shared, arguments.v, to_ring, shared.v_pipe, shared.v_pipe, false);
}

DEVICE void plan_tiles(const Arguments& arguments, Shared& shared) {
  Planner<TILE_SPAN, BLOCK_K, false> planner(arguments.call, shared.board, PACK_GQA);
  const Schedule& schedule = arguments.call.schedule;
  bool takes_turns = BLOCK_Q == GROUP_ROWS && schedule.takes_turns;
  if constexpr (SPLIT) planner.run_with_splits();
  else planner.run({schedule, /*is_awaited=*/false, takes_turns}, [](const Job&, Tile&) {});
}

// TMA would write over the next packed sequence.
DEVICE bool is_staged(const Tile& tile, int group) {
  return STAGED && (!PACKED || tile.rows_to_write >= (group + 1) * GROUP_ROWS);
}

DEVICE void store_staged(const Arguments& arguments, Shared& shared, u32 count) {
  const Tile& tile = shared.board.tiles[count];
  ROLLED for (int group = 0; group < GROUPS; ++group) {
    shared.q_pipe[group].await_free(QueryRing::at(count + Q_BUFFERS));
    Place at = tile.rows.below(group * GROUP_ROWS);
    if (is_staged(tile, group)) shared.q[count % Q_BUFFERS][group].store<DIM_V>(arguments.out_map, at);
    __syncwarp();
  }
  await_stores_read();
}

DEVICE void stream_queries(const Arguments& arguments, Shared& shared) {
  BiasLoader<GROUPS, BLOCK_K, false> bias;
  // Rows that are never loaded could hold anything, and send their warps down the softmax's slow paths.
  if constexpr (INDEXED) {
    for (auto& buffer : shared.q) buffer[0].zero_rows(PACK_GQA, GROUP_ROWS);
  }
  for (u32 count = 0;; ++count) {
    if (STAGED && count >= 2) store_staged(arguments, shared, count - 2);
    const Tile& tile = shared.board.tiles.await(count);
    if (!uniform(tile.blocks)) {
      if (STAGED && count >= 1) store_staged(arguments, shared, count - 1);
      return;
    }
    if (Q_BUFFERS == 1 && (PACK_GQA == 1 || INDEXED) && count > 0)
      prefetch_rows<BLOCK_Q, DEPTH>(arguments.q, tile.rows);
    auto ring = QueryRing::at(count);
    ROLLED for (int group = 0; group < ROW_GROUPS; ++group) {
      shared.q_pipe[group].await_free(ring);
      Place at = tile.rows.below(group * GROUP_SPAN);
      Barrier& full = shared.q_pipe[group].full[ring.slot];
      shared.q[ring.slot][group].load<DEPTH, PACK_GQA * GROUP_SPAN>(arguments.q, at, full);
    }
    bias.load(arguments.call, shared, tile, 1);
  }
}
