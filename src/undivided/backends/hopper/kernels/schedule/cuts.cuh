// Decides into which chunks to cut the keys of a batch, from an estimate of the time that each way would take.
#pragma once
#include "common/scoring.cuh"

// What merging needs to know of a job that was a chunk.
struct alignas(16) ChunkRecord { FIELDS(ChunkRecord) };

// splits.py says why there are enough slots, and what the times are.
struct Splits { FIELDS(Splits) };

// The tiles of a batch's first `sequences` are cut into chunks of at most so many blocks.
struct Cut {
  static constexpr int ALL = 0x7fffffff;
  int blocks, sequences = ALL;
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
  // about so many jobs for each CTA. So many `readers` share their keys. If all sequences have `each` tiles, the last
  // lane cuts only those that whole waves would leave over.
  DEVICE Cut quickest_cut(const Splits& splits, int readers, int each) const {
    auto over = [](float a, float b) { return ceilf((a - 0.5f) / b); };  // the division is approximate
    auto fitting = [](float a, float b) { return floorf((a + 0.5f) / b); };
    // How much longer a block takes while so many CTAs share the memory.
    auto slowdown = [&](float busy) {
      float load = busy / (splits.saturating_ctas * readers);
      return sqrtf(sqrtf(1 + load * load * load * load));
    };
    float ctas = gridDim.x, n = 1 + lane_index() % 8;
    int way = lane_index() / 8;
    float tiles = long_tiles, least = fmaxf(splits.least_blocks, ceilf(total / (splits.jobs_per_cta * ctas)));
    float chunks = way == 0 ? n : way == 1 ? fitting(n * ctas, tiles) : floorf(longest * n * ctas / total) + way - 2;

    float whole_waves = fitting(tiles, ctas), left_over = over(tiles - whole_waves * ctas, each);
    bool has_rest = each && !shorter && whole_waves > 0 && left_over > 0 && left_over * each < ctas;
    bool cuts_rest = has_rest && lane_index() == WARP - 1;
    float whole_time = 0;
    if (cuts_rest) {
      tiles = left_over * each;
      chunks = fitting(ctas, tiles);
      least = splits.least_blocks;
      whole_time = whole_waves * longest * slowdown((long_tiles - tiles) / whole_waves);
    }

    float blocks = fminf(fmaxf(over(longest, fmaxf(chunks, 1)), least), longest);
    float jobs = tiles * over(longest, blocks), waves = over(jobs, ctas);
    float others = fmaxf(total - float(long_tiles) * longest, 0) / blocks;
    float in_last_wave = fminf(jobs - (waves - 1) * ctas + others, ctas);
    float time = whole_time + blocks * ((waves - 1) * slowdown(ctas) + slowdown(in_last_wave));
    // What a mask hides is not known here, so any tile may be short.
    float tail = 0.5f * fminf(MASKED ? longest : shorter, cuts_rest ? longest : blocks);
    time = fmaxf(time, total / ctas * slowdown(ctas) + tail);
    if (blocks < longest)
      time += splits.merge_time + splits.chunk_time * (cuts_rest ? 1 : fmaxf(waves, total / (blocks * ctas)));
    int quickest = __reduce_min_sync(ALL_LANES, __float_as_uint(time) & ~(WARP - 1) | lane_index()) % WARP;
    return {__shfl_sync(ALL_LANES, blocks < longest ? int(blocks) : longest, quickest),
            __shfl_sync(ALL_LANES, cuts_rest ? int(left_over) : Cut::ALL, quickest)};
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
