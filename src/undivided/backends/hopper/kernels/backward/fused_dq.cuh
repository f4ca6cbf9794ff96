// A consumer warpgroup's share of dQ += dS^T K in a FUSED kernel, which goes to the sum of dq_sum.cuh.
//
// The product runs over all of the tile's keys, so it needs the dS of both warpgroups, and is computed a step late.
// They split it by columns if dQ has two panels, and otherwise by rows. Each publishes its dS together with the dQ
// that it adds, and passes the ping-pong before the other starts its next dQ. Only a tile's last dQ needs a barrier.
//
// A step with a previous one takes `start`, `share_ds` and `add_to_sum`, and a tile's first step `share_ds` and
// `finish_first_step`. `count` is the tile's number in this CTA. With ORDERED, `add_to_sum` leaves the addition itself
// to an adder (see ordered_dq.cuh).
#pragma once
#include "backward/accumulators.cuh"

// A block in a tile's list, and a head among the tile's.
struct Step {
  int block = -1, head = 0;
  DEVICE bool exists() const { return block >= 0; }
};

using DqPart = float[LINE / 2];  // a warpgroup's 64 x 64 of a block's dQ

// A consumer thread's place among the others, and in its loop.
struct ConsumerPlace {
  const int warp, group;
  const u32 lane;
  u32 steps = 0;  // over all tiles

  DEVICE ConsumerPlace(int warp, u32 lane) : warp(warp), group(warp / 4), lane(lane) {}
  DEVICE void advance() { ++steps; }
};

class FusedDq : public ConsumerPlace {
 public:
  DEVICE FusedDq(const Arguments& arguments, Shared& shared, int warp, u32 lane)
      : ConsumerPlace(warp, lane), arguments(arguments), shared(shared),
        ds_start(held(shared.ds[0].own_start(group * GROUP_ROWS))), dq_start(held(shared.dq[warp].own_start(lane))) {}

  DEVICE void open_tile(const Tile& tile) {
    queries = {uniform(tile.columns.row), uniform(tile.columns.head), uniform(tile.columns.batch)};
    end_query = uniform(tile.band.end_column);
  }

  // For the previous step.
  DEVICE void start(DqPart& dq, u32 count) {
    start_dot_columns(dq, shared.ds[(steps - 1) % 2], first_row(), shared.qk_tile[count % QK_BUFFERS], panel() * LINE);
  }

  DEVICE void share_ds(const Operand& ds) {
    shared.ds[0].write<BLOCK>(ds_start + steps % 2 * sizeof(shared.ds[0]), [&](int i) { return ds.pairs[i]; });
  }

  DEVICE void add_to_sum(DqPart& dq, Step step) {
    if (ORDERED) return hand_over(dq);
    int row = step.block * BLOCK + first_row() + warp % 4 * WARP_ROWS;
    Place at = queries.below(row);
    at.head += step.head;
    float* target = arguments.pre_post.sum(at, panel());
    int rows = end_query - row;
    mma_wait<0>(dq);
    await_stores_read();
    __syncwarp();
    shared.dq[warp].write(dq, at.row, dq_start);
    shared.dq[warp].start_adding(target, clamp(rows, 0, WARP_ROWS));
  }

  // It has no dQ to add, and so has the time to wait for the previous tile's.
  DEVICE void finish_first_step(u32 count) {
    publish_shared();
    if (BACKGROUND) signal_previous_tile(count);
    shared.qk_tile_pipe[1 - group].await_full(TileRing::at(count));  // dQ reads the other warpgroup's K too
  }

  // The dQ of the tile's last step, which is the last reader of K.
  DEVICE void finish_tile(Step last, u32 count, PingPong<GROUPS> ping_pong) {
    DqPart dq;
    ping_pong.meet();
    start(dq, count);
    add_to_sum(dq, last);
    UNROLL for (int owner = 0; owner < GROUPS; ++owner) shared.qk_tile_pipe[owner].release(TileRing::at(count));
  }

  // After all `count` tiles. With BACKGROUND the warp then helps to postprocess, with its staging buffer as a queue.
  DEVICE void close(u32 count) {
    if (!BACKGROUND) return await_stores_read();
    using Queue = LoadQueue<sizeof(SumStage) / sizeof(LoadQueue<1>)>;
    signal_previous_tile(count);
    __syncwarp();
    arguments.background().run</*POSTPROCESS=*/true>(reinterpret_cast<Queue&>(shared.dq[warp]));
  }

 private:
  const Arguments& arguments;
  Shared& shared;
  const u32 ds_start;  // this thread's address in the first block of dS
  const u32 dq_start;  // and in its warp's staging buffer
  Place queries;       // the tile's first, and the end of them counted from there, kept in uniform registers
  int end_query;

  DEVICE int panel() const { return dq_panel(group); }
  DEVICE int first_row() const { return dq_first_row(group); }

  // The previous step's dQ, to an adder.
  DEVICE void hand_over(DqPart& dq) {
    if constexpr (ORDERED) {
      shared.handovers[group].taken.wait(steps - 2);
      mma_wait<0>(dq);
      shared.dq[warp].write(dq, queries.row, dq_start);
      shared.handovers[group].announce_staged(steps - 1);
    }
  }

  DEVICE void signal_previous_tile(u32 count) {
    await_stores();
    shared.summed[(count - 1) % 2].arrive(count > 0);
  }
};

struct NoFusedDq : ConsumerPlace {
  DEVICE NoFusedDq(const Arguments&, Shared&, int warp, u32 lane) : ConsumerPlace(warp, lane) {}
  DEVICE void open_tile(const Tile&) {}
  DEVICE void start(DqPart&, u32) {}
  DEVICE void share_ds(const Operand&) {}
  DEVICE void add_to_sum(DqPart&, Step) {}
  DEVICE void finish_first_step(u32) {}
  DEVICE void finish_tile(Step, u32, PingPong<GROUPS>) {}
  DEVICE void close(u32) {}
};
