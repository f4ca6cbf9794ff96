// Hands tiles to the CTAs of a persistent kernel: a planner warp draws a ticket, turns it into a sequence, a head
// and a tile.
//
// Tickets run through sections of heads, and within a section from the costliest tiles to the cheapest. A section is
// the heads that stream the same rows, which keeps those in L2 and mixes cheap, memory-bound tiles with costly ones.
// The last section is as wide as L2 allows, so that it ends in many cheap tiles and the CTAs finish together.
// With ORDERED all are that wide, and the first also takes the heads left over: a head's tiles follow each other a few
// steps apart, and would wait if they started together.
#pragma once
#include "common/sequences.cuh"

// For each stream that has run this kernel: the next ticket, that of the second queue of splits.cuh, and the count of
// merging.cuh. A kernel leaves them at zero.
__device__ int stream_counters[STREAM_SLOTS][4];

struct Schedule {
  FIELDS(Schedule)

  DEVICE int* counters() const { return own_counters ? own_counters : stream_counters[stream_slot]; }
};

// Some of a tile's columns, counted in their sequence.
struct Part { int from = 0, to = 0x7fffffff; };

// Which of the chunks of a tile's keys a job is, and where it leaves its result. A whole tile has no slot.
struct Chunk {
  int slot = -1;
  int index = 0, count = 1;
  int slot_stride = 0;  // from one to the next
};

// Rank 0 is the last tile of its head to be handed out. A negative rank means that none is left, and `tiles`
// then counts those of all heads.
struct Job {
  int sequence, head, rank, tiles;
  Chunk chunk = {};

  static DEVICE Job beyond(int all_tiles) { return {0, 0, -1, all_tiles}; }
};

// A CTA may only become resident after the others, if another kernel holds its SM. So it draws even its first ticket if
// they may wait for its jobs, or if the call is long. Otherwise that is its index, which spares a trip to memory. All
// lanes of one warp call these together.
struct Counter {
  const Schedule& schedule;
  const bool is_awaited = false;
  const bool takes_turns = false;  // tiles are so short that a trip to the counter would outlast them

  // For the CTA's `count`th job.
  DEVICE int draw(u32 count) const {
    if (takes_turns) return worker_index() + count * worker_count();
    int given = is_awaited || schedule.is_long ? 0 : worker_count();
    return count == 0 && given ? worker_index() : draw_ticket(schedule.counters()) + given;
  }

  // Each CTA draws exactly one ticket beyond the last job, and the last to do so resets the counter.
  DEVICE void retire(int ticket, int jobs, int queue = 0) const {
    if (ticket == jobs + worker_count() - 1 && !rank_in_pair() && elected()) schedule.counters()[queue] = 0;
  }
};

// Finds the sequence that a ticket falls in, where sequences have different numbers of jobs. Tickets only grow, so
// the search goes on from where it stopped, with a sequence for each lane. It may take several passes over them.
struct Search {
  static constexpr int FIRST = PACKED ? -1 : 0;
  // Few sequences are taken in several passes, the long ones first. Many need no sorting to finish together.
  static constexpr int MOST_SORTED = 256;
  int passed = 0;  // tickets that belong to sequences before `sequence`; in the end, all of them
  int sequence = FIRST;
  int pass = 0;
  int in_first_pass = 0;  // tickets, once that has ended

  // Returns the number of jobs of the sequence at which it stops, or 0 at the end.
  // All lanes call prepare() before those that have a sequence call count_jobs(index).
  template <class Prepare, class Count>
  DEVICE int advance_to(int ticket, const Batch& batch, int passes, Prepare prepare, Count count_jobs) {
    int last = batch.sequences - 1 - FIRST;
    while (pass < passes) {
      prepare();
      int jobs = sequence + lane_index() <= last ? count_jobs(sequence + lane_index()) : 0;
      int end = passed + running_sum(jobs);
      if (u32 reaching = __ballot_sync(ALL_LANES, ticket < end)) {
        int owner = __ffs(reaching) - 1;
        sequence += owner;
        passed = __shfl_sync(ALL_LANES, end - jobs, owner);
        return __shfl_sync(ALL_LANES, jobs, owner);
      }
      passed = __shfl_sync(ALL_LANES, end, WARP - 1);
      sequence += WARP;
      if (sequence > last) {
        sequence = FIRST;
        if (pass++ == 0) in_first_pass = passed;
      }
    }
    return 0;
  }

  static DEVICE int running_sum(int x) {
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
      int earlier = __shfl_up_sync(ALL_LANES, x, distance);
      if (lane_index() >= distance) x += earlier;
    }
    return x;
  }
};

// A head and a rank, for a ticket that is counted back from the last.
template <bool BY_KEYS>
DEVICE Job place_in_sections(const Batch& batch, const Schedule& schedule, u32 from_last, u32 all_heads, u32 tiles,
                             u32 streamed_rows) {
  u32 sharing = BY_KEYS ? 1 : u32(batch.group) / PACK_GQA;  // heads that stream the same rows
  u32 width = min(max(schedule.last_section_rows / max(streamed_rows, 1u), 1u) * sharing, all_heads);
  u32 later_heads = 0;
  if (ORDERED) {
    u32 last = all_heads / width - 1;
    later_heads = min(from_last / (width * tiles), last) * width;
    if (later_heads == last * width) width = all_heads - later_heads;
  } else if (from_last >= width * tiles) {
    width = sharing;
    later_heads = from_last / (width * tiles) * width;
  }
  u32 in_section = from_last - later_heads * tiles;
  return {0, int(all_heads - 1 - later_heads - in_section % width), int(in_section / width), int(tiles)};
}

// Tiles have ROWS queries, or with BY_KEYS so many keys.
template <int ROWS, bool BY_KEYS> class Tickets {
 public:
  DEVICE Tickets(const Batch& batch, const Schedule& schedule, int heads)
      : batch(batch), schedule(schedule), heads(heads) {}

  // Tickets must not decrease.
  DEVICE Job find(int ticket) { return PACKED ? find_packed(ticket) : find_dense(ticket); }

 private:
  static constexpr int LEADING_SHARE = 64;
  static constexpr int LONG = 4096, MEDIUM = 1024;

  const Batch& batch;
  const Schedule& schedule;
  const int heads;
  Search search;

  DEVICE Job place(u32 from_last, u32 all_heads, u32 tiles, u32 streamed_rows) const {
    return place_in_sections<BY_KEYS>(batch, schedule, from_last, all_heads, tiles, streamed_rows);
  }

  DEVICE Job find_dense(int ticket) {
    int tiles = ceil_div(BY_KEYS ? batch.seq_k : batch.seq_q, ROWS);
    int jobs = batch.sequences * heads * tiles;
    if (ticket >= jobs) return Job::beyond(jobs);
    u32 all_heads = batch.sequences * heads;
    // A few queries that see everything may cost as much as a CTA's whole share, so a mask's costliest tiles lead.
    int leading = LISTED && !BY_KEYS ? tiles / LEADING_SHARE : 0;
    Job job = {0, int(ticket % all_heads), int(tiles - 1 - ticket / all_heads), tiles};
    if (ticket >= leading * all_heads)
      job = place(jobs - 1 - ticket, all_heads, tiles - leading, BY_KEYS ? batch.seq_q : batch.seq_k);
    u32 pair = job.head;
    bool batch_first = BIAS_BITS && schedule.batch_first;
    job.sequence = batch_first ? pair % batch.sequences : pair / heads;
    job.head = batch_first ? pair / batch.sequences : pair % heads;
    return job;
  }

  DEVICE int rows_of(int index, bool keys) const {
    const int* offsets = keys ? batch.cu_seqlens_k : batch.cu_seqlens_q;
    return span_of(batch, offsets, keys ? batch.seq_k : batch.seq_q, index).count;
  }

  DEVICE Job find_packed(int ticket) {
    bool sorted = batch.sequences <= Search::MOST_SORTED;
    int jobs = search.advance_to(ticket, batch, sorted ? 3 : 1, [] {}, [&](int index) {
      int streamed = rows_of(index, !BY_KEYS);
      bool is_due = !sorted || search.pass == (streamed < LONG) + (streamed < MEDIUM);
      // Queries without keys need a tile too, or the background would not preprocess and postprocess them.
      return is_due * heads * max(ceil_div(rows_of(index, BY_KEYS), ROWS), BY_KEYS && streamed > 0);
    });
    if (!jobs) return Job::beyond(search.passed);
    Job job = place(search.passed + jobs - 1 - ticket, heads, u32(jobs) / heads, rows_of(search.sequence, !BY_KEYS));
    job.sequence = search.sequence;
    return job;
  }
};
