// Hands tiles to the CTAs of a persistent kernel: a planner warp draws a ticket, turns it into a sequence, a head
// and a tile.
//
// Tickets run through sections of heads, and within a section from the dearest tiles to the cheapest. A section is
// the heads that stream the same rows, which keeps those in L2 and mixes cheap, memory-bound tiles with dear ones.
// The last section is as wide as L2 allows, so that it ends in many cheap tiles and the CTAs finish together.
#pragma once
#include "sequences.cuh"

// The next ticket, for each stream that has run this kernel. A kernel leaves its counter at zero.
__device__ int stream_counters[STREAM_SLOTS];

struct Schedule {
  int last_section_rows;  // about so many are streamed, over all its heads
  int batch_first;        // sequences run through before heads do, because they share a bias
  int* counter;           // a zero, or null for stream_counters[stream_slot]; launch.py adds these two
  int stream_slot;
};

// Rank 0 is the last tile of its head to be handed out. A negative rank means that none is left.
struct Job { int sequence, head, rank, tiles; };

// Tiles have ROWS queries, or with BY_KEYS so many keys. All lanes of one warp call `next` together.
template <int ROWS, bool BY_KEYS> class Tickets {
 public:
  DEVICE Tickets(const Batch& batch, const Schedule& schedule, int heads)
      : batch(batch), schedule(schedule), heads(heads) {}

  // A CTA's first ticket is its index, which spares a trip to memory.
  DEVICE Job next(bool is_first) {
    int ticket = is_first ? blockIdx.x : draw();
    Job job = PACKED ? find_packed(ticket) : find_dense(ticket);
    // Each CTA draws exactly one ticket beyond the last tile.
    if (job.rank < 0 && ticket == passed + gridDim.x - 1 && elected()) *counter() = 0;
    return job;
  }

 private:
  // Few packed sequences are taken in three passes, the long ones first. Many need no sorting to finish together.
  static constexpr int MOST_SORTED = 256;
  static constexpr int LONG = 4096, MEDIUM = 1024;

  const Batch& batch;
  const Schedule& schedule;
  const int heads;
  int passed = 0;  // tickets that belong to sequences before `cursor`; in the end, all of them
  int cursor = -1;
  int pass = 0;

  DEVICE int* counter() const { return schedule.counter ? schedule.counter : stream_counters + schedule.stream_slot; }

  DEVICE int draw() const {
    int drawn = 0;
    if (lane_index() == 0) drawn = atomicAdd(counter(), 1);
    return uniform(drawn) + gridDim.x;
  }

  // Counts back from the last ticket.
  DEVICE Job place(u32 from_last, u32 all_heads, u32 tiles, u32 streamed_rows) const {
    u32 sharing = BY_KEYS ? 1 : batch.group;  // heads that stream the same rows
    u32 width = min(max(schedule.last_section_rows / max(streamed_rows, 1u), 1u) * sharing, all_heads);
    u32 later_heads = 0;
    if (from_last >= width * tiles) {
      width = sharing;
      later_heads = from_last / (width * tiles) * width;
    }
    u32 in_section = from_last - later_heads * tiles;
    return {0, int(all_heads - 1 - later_heads - in_section % width), int(in_section / width), int(tiles)};
  }

  DEVICE Job find_dense(int ticket) {
    int tiles = ceil_div(BY_KEYS ? batch.seq_k : batch.seq_q, ROWS);
    passed = batch.sequences * heads * tiles;
    if (ticket >= passed) return {0, 0, -1, 0};
    Job job = place(passed - 1 - ticket, batch.sequences * heads, tiles, BY_KEYS ? batch.seq_q : batch.seq_k);
    u32 pair = job.head;
    if (BIAS_BITS && schedule.batch_first)
      return {int(pair % batch.sequences), int(pair / batch.sequences), job.rank, tiles};
    return {int(pair / heads), int(pair % heads), job.rank, tiles};
  }

  // Tickets only grow, so the search goes on from where it stopped, with a sequence for each lane.
  DEVICE Job find_packed(int ticket) {
    bool sorted = batch.sequences <= MOST_SORTED;
    while (pass < (sorted ? 3 : 1)) {
      int index = cursor + lane_index();
      int tiles = 0;
      int streamed = 0;
      if (index <= batch.sequences) {
        int queries = span_of(batch, batch.cu_seqlens_q, batch.seq_q, index).count;
        int keys = span_of(batch, batch.cu_seqlens_k, batch.seq_k, index).count;
        streamed = BY_KEYS ? queries : keys;
        if (!sorted || pass == (streamed < LONG) + (streamed < MEDIUM))
          tiles = ceil_div(BY_KEYS ? keys : queries, ROWS);
      }
      int end = passed + heads * running_sum(tiles);
      if (u32 reaching = __ballot_sync(ALL_LANES, ticket < end)) {
        int owner = __ffs(reaching) - 1;
        end = __shfl_sync(ALL_LANES, end, owner);
        tiles = __shfl_sync(ALL_LANES, tiles, owner);
        cursor += owner;
        passed = end - heads * tiles;
        Job job = place(end - 1 - ticket, heads, tiles, __shfl_sync(ALL_LANES, streamed, owner));
        job.sequence = cursor;
        return job;
      }
      passed = __shfl_sync(ALL_LANES, end, WARP - 1);
      cursor += WARP;
      if (cursor > batch.sequences) {
        cursor = -1;
        ++pass;
      }
    }
    return {0, 0, -1, 0};
  }

  static DEVICE int running_sum(int x) {
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
      int earlier = __shfl_up_sync(ALL_LANES, x, distance);
      if (lane_index() >= distance) x += earlier;
    }
    return x;
  }
};
