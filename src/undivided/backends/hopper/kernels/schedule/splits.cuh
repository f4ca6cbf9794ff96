// Balances any batch. It splits the keys of tiles into chunks wherever SMs would otherwise idle, and runs tiles that
// wait for memory beside those that wait for the tensor cores. Each chunk is a job of its own, which leaves its
// unnormalised output in a slot. merging.cuh puts those together.
//
// Every planner works out the same jobs from the real lengths, so one captured launch serves them as they grow.
#pragma once
#include "schedule/cuts.cuh"
#include "schedule/tickets.cuh"

// A sequence's tiles, those of them that hold more than padding, and about how many blocks the longest has.
template <int ROWS, int WIDTH> struct Extent {
  int tiles, queries, blocks;

  static DEVICE Extent of(const Batch& batch, int index) {
    Sequence sequence(batch, index);
    int keys = min(sequence.k_length, sequence.q_length - 1 + sequence.upper) - max(sequence.k_start, sequence.lower);
    keys = min(keys, min(sequence.q_length, ROWS) - 1 + sequence.upper - sequence.lower);
    if constexpr (INDEXED) keys = sequence.k_length;  // which the length of a list bounds
    return {int(ceil_div<u32>(sequence.queries.count, ROWS)), sequence.q_length,
            sequence.q_length ? int(ceil_div<u32>(max(keys, 0), WIDTH)) : 0};
  }

  DEVICE int real_tiles() const { return ceil_div<u32>(queries, ROWS); }
  DEVICE Extent of_lane(int lane) const {
    auto there = [&](int x) { return __shfl_sync(ALL_LANES, x, lane); };
    return {there(tiles), there(queries), there(blocks)};
  }
};

// Tickets run through the sequences three times. Split tiles come first, so that a chunk's ticket is its slot. Then
// come the long whole tiles, and the short ones fill the gaps. Among a sequence's chunks, those that read the same keys
// are neighbours, and next come its other heads, whose keys lie beside those in memory.
//
// A tile that is its sequence's only one waits for memory. In a mixed batch those have a second queue, with tickets of
// its own. Some of the first queue's first tickets send their CTAs there, and each CTA ends by emptying both.
template <int ROWS, int WIDTH> class SplitTickets {
 public:
  DEVICE SplitTickets(const Batch& batch, const Splits& splits, const Schedule& schedule, int heads)
      : batch(batch), splits(splits), schedule(schedule), heads(heads), cut{splits.least_blocks} {
    draw();
    if (!splits.is_fixed) balance();
  }

  // Starts to draw the ticket for `next`. Even the first is not the CTA's index, since others wait for chunks.
  DEVICE void draw() {
    drawn = start_count(schedule.counters() + queue);
    own = {}, own_from = Search::FIRST - 1;  // which frees their registers
  }

  // Once there is none, `all_chunks` counts those of all CTAs.
  DEVICE Job next(int& all_chunks) {
    while (true) {
      int ticket = uniform(drawn);
      bool may_divert = is_mixed && queue == 0;
      if (!may_divert || ticket >= gridDim.x || ticket % DIVERTED < DIVERTED - 1) {
        if (may_divert) ticket -= min(ticket, gridDim.x) / DIVERTED;
        Job job = find(ticket);
        if (job.rank >= 0) return job;
        Counter{schedule}.retire(ticket, job.tiles, queue);
        if (queue == 0 && elected()) all_chunks = search.in_first_pass;
        emptied |= 1 << queue;
        if (emptied == (is_mixed ? 3 : 1)) return job;
      }
      if (!(emptied & (2 >> queue))) {
        queue ^= 1;
        search = {};
        search.pass = queue ? SECOND_QUEUE : CHUNKS;
      }
      draw();
    }
  }

 private:
  enum Pass { CHUNKS, LONG_TILES, SHORT_TILES, SECOND_QUEUE };
  static constexpr u32 DIVERTED = 2;  // one CTA in so many starts with the second queue
  using Own = Extent<ROWS, WIDTH>;

  const Batch& batch;
  const Splits& splits;
  const Schedule& schedule;
  const int heads;
  Cut cut;
  int drawn;
  bool is_mixed = false;
  int queue = 0, emptied = 0;
  Search search;
  Own own;  // of a sequence for each lane
  int own_from;

  DEVICE bool sorts() const { return batch.sequences <= Search::MOST_SORTED; }

  DEVICE void read_from(int first) {
    if (first != own_from) own = Own::of(batch, min(first + lane_index(), batch.sequences - 1 - Search::FIRST));
    own_from = first;
  }

  // Backwards, so that the first search finds its sequences read.
  DEVICE void balance() {
    Workload work;
    int fewest_tiles = 1 << 30, most_tiles = 1;
    int last = Search::FIRST + (batch.sequences - 1 - Search::FIRST) / WARP * WARP;
    ROLLED for (int first = last; first >= Search::FIRST; first -= WARP) {
      read_from(first);
      if (first + lane_index() >= batch.sequences || !own.blocks) continue;
      work.add(own.real_tiles(), own.blocks);
      fewest_tiles = min(fewest_tiles, own.real_tiles());
      most_tiles = max(most_tiles, own.real_tiles());
    }
    __syncwarp();
    most_tiles = __reduce_max_sync(ALL_LANES, most_tiles);
    fewest_tiles = __reduce_min_sync(ALL_LANES, fewest_tiles);
    work.sum_over_lanes(heads);
    int readers = min(most_tiles, WARP) * (u32(batch.group) / PACK_GQA);
    cut = work.quickest_cut(splits, readers, fewest_tiles == most_tiles ? most_tiles * heads : 0);
    // The second queue puts off some of the first one's jobs, which must be short enough for that.
    is_mixed = fewest_tiles == 1 && most_tiles > 2 && 2.f * cut.blocks * gridDim.x <= work.total;
    if (cut.blocks == work.longest) search.pass = LONG_TILES;
  }

  DEVICE int chunks_of(const Own& extent, int index) const {
    bool has_room = (splits.is_fixed ? extent.queries : min(extent.queries, ROWS)) <= splits.most_queries;
    if (extent.blocks <= cut.blocks || index >= cut.sequences || !has_room) return 1;
    return min(ceil_div<u32>(extent.blocks, cut.blocks), u32(splits.most_chunks));
  }

  // A split sequence's tiles of padding are whole.
  DEVICE int jobs_of(const Own& extent, int index) const {
    int chunks = chunks_of(extent, index), split_tiles = chunks > 1 ? extent.real_tiles() : 0;
    bool is_long = 2 * extent.blocks > cut.blocks || !sorts();
    int pass = is_mixed && extent.real_tiles() == 1 ? SECOND_QUEUE : is_long ? LONG_TILES : SHORT_TILES;
    int whole_tiles = search.pass == pass ? extent.tiles - split_tiles : 0;
    return heads * (search.pass == CHUNKS ? split_tiles * chunks : whole_tiles);
  }

  DEVICE Job find(int ticket) {
    int passes = 1 + (queue ? SECOND_QUEUE : sorts() ? SHORT_TILES : LONG_TILES);
    int jobs = search.advance_to(ticket, batch, passes, [&] { read_from(search.sequence); },
                                 [&](int index) { return jobs_of(own, index); });
    if (!jobs) return Job::beyond(search.passed);
    Own extent = own.of_lane(search.sequence - own_from);
    u32 within = ticket - search.passed, per_head = u32(jobs) / heads;
    if (search.pass == CHUNKS) {
      u32 tiles = extent.real_tiles(), stride = heads * tiles;
      Chunk chunk = {ticket, int(within / stride), int(per_head / tiles), int(stride)};
      return {search.sequence, int(within % stride / tiles), int(within % tiles), extent.tiles, chunk};
    }
    Job job = {0, int(within)};
    if (per_head > 1)
      job = place_in_sections<false>(batch, schedule, jobs - 1 - within, heads, per_head, extent.blocks * WIDTH);
    return {search.sequence, job.head, job.rank + extent.tiles - int(per_head), extent.tiles};
  }
};
