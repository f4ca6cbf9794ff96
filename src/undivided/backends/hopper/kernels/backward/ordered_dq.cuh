// With ORDERED, the tiles of keys add to each block of dQ in the order of their keys, so it always rounds alike.
//
// The consumers stage a step's dQ and hand it to an adder, a warp that waits for the tile's turn. A tile only waits for
// the one before it, whose ticket was drawn earlier and so belongs to a running CTA. That cannot deadlock.
//
// A block's counter is 0 until a tile has added to it, and then the index of the tile whose turn it is. To take a turn,
// add, and pass it on lasts longer than a step, so two adders take every other one.
#pragma once
#include "backward/memory.cuh"

// For the CTA's `step`th block.
DEVICE void add_in_turn(const Arguments& arguments, Shared& shared, const Tile& tile, Block block, int head, u32 step) {
  const PrePost& pre_post = arguments.pre_post;
  int row = block.index * BLOCK;
  int rows = uniform(tile.band.end_column - row);  // 0 in a tile that sees nothing
  int index = uniform(tile.row / TILE_ROWS);
  int turn = rows > 0 && block.index < uniform(tile.inherited) ? index : 0;
  i64 line = pre_post.line({tile.columns.row + row, tile.columns.head + head, tile.columns.batch}, 0);

  if (turn) await_count_eagerly(arguments.turns + line, turn);
  fence_global_for_async();
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    float* target = pre_post.dq_sum + (line + i64(dq_panel(group)) * pre_post.seq_q + dq_first_row(group)) * LINE;
    shared.handovers[group].await_staged(step);
    shared.dq[group * WARPGROUP / WARP].start_adding(target, clamp(rows - dq_first_row(group), 0, GROUP_ROWS));
    await_stores_read();
    shared.handovers[group].taken.arrive();
  }
  await_stores();  // in PTX, a bulk operation's completion implies a proxy fence
  if (rows > 0) count_up(arguments.turns + line, index + 1 - turn);  // to index + 1, from 0 or from index
}

DEVICE void run_adder(const Arguments& arguments, Shared& shared, int adder) {
  ListReader list;
  for (u32 count = 0, step = 0;; ++count) {
    const Tile& tile = shared.board.tiles.await(count);
    if (!uniform(tile.blocks)) return;
    list.walk(shared.board, tile, arguments.heads(), false, [&](Block block, int head) {
      if (step % Handover::ADDERS == adder) add_in_turn(arguments, shared, tile, block, head, step);
      ++step;
    });
  }
}
