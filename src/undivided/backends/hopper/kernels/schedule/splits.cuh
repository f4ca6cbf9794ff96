// Balances any batch. It splits the keys of tiles into chunks wherever SMs would otherwise idle, and runs tiles that
// wait for memory beside those that wait for the tensor cores. Each chunk is a job of its own, which leaves its
// unnormalised output in a slot. merging.cuh puts those together.
//
// Every planner works out the same jobs from the real lengths, so one captured launch serves them as they grow.
#pragma once
#include "common/matrix.cuh"
#include "schedule/tickets.cuh"

struct Units { FIELDS(Units) };

// What merging needs to know of a job that was a chunk.
struct alignas(16) ChunkRecord { FIELDS(ChunkRecord) };

// splits.py says why there are enough slots, and what the times are.
struct Splits { FIELDS(Splits) };

// A sequence's tiles, those of them that hold more than padding, and about how many blocks the longest has.
template <int ROWS, int WIDTH> struct Extent {
  int tiles, queries, blocks;

  static DEVICE Extent of(const Batch& batch, int index) {
    Sequence sequence(batch, index);
    int keys = min(sequence.k_length, sequence.q_length - 1 + sequence.upper) - max(sequence.k_start, sequence.lower);
    keys = min(keys, min(sequence.q_length, ROWS) - 1 + sequence.upper - sequence.lower);
    return {int(ceil_div<u32>(sequence.queries.count, ROWS)), sequence.q_length,
            sequence.q_length ? int(ceil_div<u32>(max(keys, 0), WIDTH)) : 0};
  }

  DEVICE int real_tiles() const { return ceil_div<u32>(queries, ROWS); }
  DEVICE Extent of_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, tiles, lane), __shfl_sync(ALL_LANES, queries, lane), __shfl_sync(ALL_LANES, blocks, lane)};
  }
};

// A batch's tiles, in blocks: those that are about as long as the longest, and the longest of the others.
struct Workload {
  float total = 0;
  int longest = 0, long_tiles = 0, shorter = 0;

  DEVICE void add(int tiles, int blocks) {
    total += float(tiles) * blocks;
    raise_longest(blocks);
    if (is_long(blocks)) long_tiles += tiles;
    else shorter = max(shorter, blocks);
  }

  DEVICE void sum_over_lanes(int heads) {
    raise_longest(__reduce_max_sync(ALL_LANES, longest));
    long_tiles = max(__reduce_add_sync(ALL_LANES, long_tiles) * heads, 1);
    shorter = __reduce_max_sync(ALL_LANES, shorter);
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    total *= heads;
  }

  // Each lane estimates the time of one way to cut the longest tiles: into so many chunks, into so many waves, or into
  // about so many jobs for each CTA. Returns the blocks in a chunk of the quickest. So many `readers` share their keys.
  DEVICE int quickest_chunk(const Splits& splits, int readers) const {
    auto over = [](float a, float b) { return ceilf((a - 0.5f) / b); };  // the division is approximate
    // How much longer a block takes while so many CTAs share the memory.
    auto slowdown = [&](float busy) {
      float load = busy / (splits.saturating_ctas * readers);
      return sqrtf(sqrtf(1 + load * load * load * load));
    };
    float ctas = gridDim.x, n = 1 + lane_index() % 8;
    int way = lane_index() / 8;
    float chunks = way == 0 ? n : way == 1 ? floorf((n * ctas + 0.5f) / long_tiles) : floorf(longest * n * ctas / total);
    float least = fmaxf(splits.least_blocks, ceilf(total / (splits.jobs_per_cta * ctas)));
    float blocks = fminf(fmaxf(over(longest, fmaxf(chunks + (way == 3), 1)), least), longest);
    float jobs = long_tiles * over(longest, blocks), waves = over(jobs, ctas);
    float others = fmaxf(total - float(long_tiles) * longest, 0) / blocks;
    float in_last_wave = fminf(jobs - (waves - 1) * ctas + others, ctas);
    float time = blocks * ((waves - 1) * slowdown(ctas) + slowdown(in_last_wave));
    // What a mask hides is not known here, so any tile may be short.
    time = fmaxf(time, total / ctas * slowdown(ctas) + 0.5f * fminf(MASKED ? longest : shorter, blocks));
    if (blocks < longest) time += splits.merge_time + splits.chunk_time * fmaxf(waves, total / (blocks * ctas));
    u32 quickest = __reduce_min_sync(ALL_LANES, __float_as_uint(time) & ~(WARP - 1) | lane_index());
    return __shfl_sync(ALL_LANES, blocks < longest ? int(blocks) : longest, quickest % WARP);
  }

 private:
  DEVICE bool is_long(int blocks) const { return blocks > longest - longest / 8 - 1; }

  DEVICE void raise_longest(int blocks) {
    int before = longest;
    longest = max(longest, blocks);
    if (is_long(before)) return;
    shorter = before;
    long_tiles = 0;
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
      : batch(batch), splits(splits), schedule(schedule), heads(heads), chunk_blocks(splits.least_blocks) {
    draw();
    if (!splits.is_fixed) balance();
  }

  // Starts to draw the ticket for `next`. The first is drawn too: see merging.cuh.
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
  int chunk_blocks, drawn;
  bool is_mixed = false;
  int queue = 0, emptied = 0;
  Search search;
  Own own;  // of a sequence for each lane
  int own_from;

  DEVICE void read_from(int first) {
    if (first != own_from) own = Own::of(batch, min(first + lane_index(), batch.sequences - 1 - Search::FIRST));
    own_from = first;
  }

  // Backwards, so that the first search finds its sequences read.
  DEVICE void balance() {
    Workload work;
    int fewest_tiles = WARP, most_tiles = 1;
    ROLLED for (int first = Search::FIRST + (batch.sequences - 1 - Search::FIRST) / WARP * WARP; first >= Search::FIRST; first -= WARP) {
      read_from(first);
      if (first + lane_index() >= batch.sequences || !own.blocks) continue;
      work.add(own.real_tiles(), own.blocks);
      fewest_tiles = min(fewest_tiles, own.real_tiles());
      most_tiles = max(most_tiles, own.real_tiles());
    }
    __syncwarp();
    most_tiles = min(__reduce_max_sync(ALL_LANES, most_tiles), WARP);
    work.sum_over_lanes(heads);
    chunk_blocks = work.quickest_chunk(splits, most_tiles * (batch.group / PACK_GQA));
    // The second queue puts off some of the first one's jobs, which must be short enough for that.
    is_mixed = __any_sync(ALL_LANES, fewest_tiles == 1) && most_tiles > 2 && 2.f * chunk_blocks * gridDim.x <= work.total;
    if (chunk_blocks == work.longest) search.pass = LONG_TILES;
  }

  DEVICE int chunks_of(const Own& extent) const {
    bool has_room = (splits.is_fixed ? extent.queries : min(extent.queries, ROWS)) <= splits.most_queries;
    if (extent.blocks <= chunk_blocks || !has_room) return 1;
    return min(ceil_div<u32>(extent.blocks, chunk_blocks), u32(splits.most_chunks));
  }

  // A split sequence's tiles of padding are whole.
  DEVICE int jobs_of(const Own& extent) const {
    int chunks = chunks_of(extent), split_tiles = chunks > 1 ? extent.real_tiles() : 0;
    int pass = is_mixed && extent.real_tiles() == 1 ? SECOND_QUEUE : 2 * extent.blocks > chunk_blocks ? LONG_TILES : SHORT_TILES;
    return heads * (search.pass == CHUNKS ? split_tiles * chunks : (search.pass == pass) * (extent.tiles - split_tiles));
  }

  DEVICE Job find(int ticket) {
    int jobs = search.advance_to(ticket, batch, SECOND_QUEUE + queue, [&] { read_from(search.sequence); },
                                 [&](int) { return jobs_of(own); });
    if (!jobs) return Job::beyond(search.passed);
    Own extent = own.of_lane(search.sequence - own_from);
    u32 within = ticket - search.passed, per_head = u32(jobs) / heads;
    if (search.pass == CHUNKS) {
      u32 tiles = extent.real_tiles(), stride = heads * tiles;
      Chunk chunk = {ticket, int(within / stride), int(per_head / tiles), int(stride)};
      return {search.sequence, int(within % stride / tiles), int(within % tiles), extent.tiles, chunk};
    }
    Job job = {0, int(within)};
    if (per_head > 1) job = place_in_sections<false>(batch, schedule, jobs - 1 - within, heads, per_head, extent.blocks * WIDTH);
    return {search.sequence, job.head, job.rank + extent.tiles - int(per_head), extent.tiles};
  }
};
