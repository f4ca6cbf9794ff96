// The warps of backward.cu that do not multiply.
#pragma once
#include "backward/memory.cuh"
#include "schedule/planner.cuh"

DEVICE void plan_tiles(const Arguments& arguments, Shared& shared) {
  Planner<TILE_ROWS, BLOCK, BY_KEYS, MIXES_ROWS> planner(arguments.call, shared.board, arguments.heads());
  if constexpr (WANT_DBIAS) arguments.dbias.plan<TILE_ROWS, BLOCK>(planner);
  else if constexpr (!BACKGROUND) planner.run({arguments.call.schedule, ORDERED}, [](const Job&, Tile&) {});
  else planner.run({arguments.call.schedule, true}, [&](const Job& job, Tile& tile) {
    tile.progress_unit = arguments.background().unit_of(job);
    arguments.background().await_preprocessed(job);
  });
}

// All four warps preprocess for the first tiles. Then some go on with that, and the others turn to postprocessing.
DEVICE void work_in_background(const Arguments& arguments, Shared& shared, int warp) {
  BackgroundQueue& queue = shared.queues[warp];
  await_previous_kernel();
  arguments.background().run<false>(queue, warp < arguments.preprocessing_warps);
  arguments.background().run<true>(queue);
}

DEVICE void stream_qk(const Arguments& arguments, Shared& shared) {
  CleanLoader loader{shared.landed[0], arguments.tensor_columns()};
  stream_blocks<BLOCK, STAGES>(shared.board, arguments.heads(), true, [&](Streamed rows, Ring<STAGES> ring) {
    Barrier& full = shared.qk_block_pipe.full[ring.slot];
    auto load = [&] {
      shared.qk_block_pipe.await_free(ring);
      loader.load(shared.qk_block[ring.slot], arguments.qk_block, rows.at, rows.first, rows.end, full);
    };
    if constexpr (!BY_KEYS) load();
    else shared.statistics[ring.slot].load(arguments.statistics, arguments.call.batch, rows.at, rows.end, full, load);
  });
}

DEVICE void stream_vdo(const Arguments& arguments, Shared& shared) {
  CleanLoader loader{shared.landed[1], arguments.tensor_columns()};
  stream_blocks<BLOCK, STAGES>(shared.board, arguments.heads(), false, [&](Streamed rows, Ring<STAGES> ring) {
    shared.vdo_block_pipe.await_free(ring);
    Barrier& full = shared.vdo_block_pipe.full[ring.slot];
    loader.load(shared.vdo_block[ring.slot], arguments.vdo_block, rows.at, rows.first, rows.end, full);
    rows.warm_mask<TILE_ROWS, BLOCK, BY_KEYS>(arguments.call, shared.board);
  });
}

// Tells postprocessing that the tile's dQ has landed. The consumers leave that to warp 3, since the fence that it takes
// would cost them a step.
DEVICE void report_previous_tile(const Arguments& arguments, Shared& shared, u32 count) {
  if (!BACKGROUND || count == 0) return;
  auto previous = Ring<2>::at(count - 1);
  shared.summed[previous.slot].wait(previous.phase);
  arguments.background().report_summed(shared.board.tiles[count - 1].progress_unit);
}

DEVICE void load_tiles(const Arguments& arguments, Shared& shared) {
  CleanLoader loader{shared.landed[2], arguments.tensor_rows()};
  BiasLoader<GROUPS, BLOCK, BY_KEYS> bias;
  for (u32 count = 0;; ++count) {
    const Tile& tile = shared.board.tiles.await(count);
    if (!uniform(tile.blocks)) return report_previous_tile(arguments, shared, count);
    if (count > 0 && QK_BUFFERS == 1) prefetch_rows<TILE_ROWS, DIM>(arguments.qk_tile, tile.rows);
    if (count > 0 && NEEDS_DS) prefetch_rows<TILE_ROWS, DIM_V>(arguments.vdo_tile, tile.rows);

    auto load = [&](auto& matrix, const TensorMap& map, auto& pipe, auto ring, int first) {
      pipe.await_free(ring);
      Place at = tile.rows.below(first);
      Barrier& full = pipe.full[ring.slot];
      if (MIXES_ROWS) loader.load(matrix, map, at, tile.band.first_row - first, tile.band.end_row - first, full);
      else matrix.load(map, at, full);
    };
    auto load_qk = [&](int group) {
      auto ring = TileRing::at(count);
      load(shared.qk_tile[ring.slot][group], arguments.qk_tile, shared.qk_tile_pipe[group], ring, group * GROUP_ROWS);
    };
    auto load_vdo = [&](int group) {
      int first = group * GROUP_ROWS;
      auto rows = [&] {
        load(shared.vdo_tile[group], arguments.vdo_tile, shared.vdo_tile_pipe[group], Ring<1>::at(count), first);
      };
      if constexpr (BY_KEYS) rows();
      else shared.statistics[group].load(arguments.statistics, arguments.call.batch, tile.rows.below(first),
                                         tile.band.end_row - first, shared.vdo_tile_pipe[group].full[0], rows);
    };
    // In the order in which the consumers release the buffers.
    constexpr bool QK_FIRST = QK_BUFFERS > 1;
    constexpr bool QK_LAST = FUSED && !QK_FIRST;
    ROLLED for (int group = 0; QK_FIRST && group < GROUPS; ++group) load_qk(group);
    ROLLED for (int group = 0; group < GROUPS; ++group) {
      if (!QK_FIRST && !QK_LAST) load_qk(group);
      if constexpr (NEEDS_DS) load_vdo(group);
    }
    ROLLED for (int group = 0; QK_LAST && group < GROUPS; ++group) load_qk(group);
    bias.load(arguments.call, shared, tile, arguments.heads());
    report_previous_tile(arguments, shared, count);
  }
}
