// Does the preprocessing and postprocessing of pre_post.cuh while the tensor cores are busy. As launches of their own,
// those passes only wait for memory, and take a fifth of the time at 1,024 tokens.
//
// A unit is a sequence and the heads that its tiles of keys cover. Its queries are cut into tasks, a fixed number for
// each tile, and warps draw those in the order of the tiles. A tile waits until its unit is preprocessed, and a task of
// postprocessing waits until all of the unit's tiles have added to dQ. Preprocessing waits for nothing, and all three
// kinds of ticket go only to warps that are running, so nothing deadlocks however few CTAs are resident.
#pragma once
#include "backward/pre_post.cuh"
#include "schedule/tickets.cuh"

// Zeros at the launch.
struct Progress {
  struct Unit { int preprocessed, summed; };  // in tasks, and in tiles

  int tickets[2];  // to preprocess, and to postprocess
  Unit units[1];   // (sequences, heads / heads of a tile)
};

template <int TILE_ROWS> struct Background {
  const PrePost& pre_post;
  const Batch& batch;
  const Schedule& schedule;
  Progress* const progress;  // null if pre_post.cu does the work
  const u32 heads;           // of a tile

  DEVICE int unit_of(const Job& job) const { return (job.sequence + PACKED) * head_groups() + job.head; }

  DEVICE void await_preprocessed(const Job& job) const {
    if (progress) await_count(&progress->units[unit_of(job)].preprocessed, job.tiles * per_tile());
  }

  // Once all of a tile's additions to dQ have landed.
  DEVICE void report_summed(int unit) const {
    if (progress) count_up(&progress->units[unit].summed);
  }

  // By a warp: does tasks of preprocessing, or with POSTPROCESS of postprocessing. All that are left, or just one.
  template <bool POSTPROCESS, class Queue> DEVICE void run(Queue& queue, bool goes_on = true) const {
    if (!progress) return;
    Tickets<TILE_ROWS, true> tickets(batch, schedule, head_groups());
    do {
      u32 ticket = draw_ticket(&progress->tickets[POSTPROCESS]);
      Job job = tickets.find(ticket / per_tile());
      if (job.rank < 0) return;
      int unit = uniform(unit_of(job));
      if (POSTPROCESS) await_count<NAP>(&progress->units[unit].summed, job.tiles);

      // A unit's tasks take a head's rows in turn, a warp's worth at a time.
      Span span = span_of(batch, batch.cu_seqlens_q, batch.seq_q, job.sequence);
      Place at = {uniform(span.first + (job.rank * SHARES + ticket % SHARES) * WARP),
                  uniform(job.head * heads + ticket % per_tile() / SHARES), PACKED ? 0 : uniform(job.sequence)};
      int end = uniform(span.first + span.count);
      ROLLED for (int step = uniform(job.tiles * SHARES * WARP); at.row < end; at.row += step) {
        if (POSTPROCESS) pre_post.postprocess(queue, at, min(end - at.row, WARP));
        else pre_post.preprocess(queue, at, min(end - at.row, WARP));
      }
      if (POSTPROCESS) continue;
      fence_global_for_async();
      count_up(&progress->units[unit].preprocessed);
    } while (goes_on);
  }

 private:
  static constexpr int NAP = 1000;               // nanoseconds; hundreds of warps may be watching one counter
  static constexpr int SHARES = 2 * SUM_PANELS;  // of each head of a tile

  DEVICE int head_groups() const { return u32(batch.heads) / heads; }
  DEVICE u32 per_tile() const { return heads * SHARES; }
};
