// Puts together the chunks of splits.cuh, inside the kernel that computed them.
//
// A chunk leaves its unnormalised output in a slot, and is counted. When a CTA has no more jobs it waits for all chunks
// to be counted. Then, for each chunk of its own, it merges that chunk's share of the tile's output. The wait cannot
// deadlock, whatever shares the GPU: by then all tickets have been drawn, and only running CTAs draw them.
//
// In a slot, each 16 columns of a row are in the order that lets a thread store four at once: 0, 1, 8, 9, 2, 3, 10...
#pragma once
#include "forward/memory.cuh"
#include "forward/reference.cuh"

constexpr int MERGING_WARPS = GROUPS * WARPGROUP / WARP;

DEVICE int* chunk_counter(const Call& call) { return call.schedule.counters() + 2; }

// By a warpgroup, for its columns of the output.
template <int N>
DEVICE void write_chunk(const Splits& splits, const OwnRows& rows, int first_column, const float (&output)[N],
                        float descale, const float2 (&max_and_sum)[2]) {
  UNROLL for (int half = 0; half < 2; ++half) {
    float* row = reinterpret_cast<float*>(splits.partials.at(rows.at[half]));
    float* own = row + first_column + lane_index() % 4 * 4;
    UNROLL for (int i = 2 * half; i < N; i += 8) {
      auto bits = [&](int j) { return __float_as_uint(output[i + j] * descale); };
      store_if(rows.exists[half], own + i / 8 * 16, {bits(0), bits(1), bits(4), bits(5)});
    }
    // All four lanes write, since L2 would fetch the rest of a sector from memory. With RETURN_MAX, the second has the
    // largest score in the place of the row max.
    store_if(rows.exists[half] & (first_column == 0), row + DIM_V + lane_index() % 4 * 2, max_and_sum[half].x,
             max_and_sum[half].y);
  }
}

// By all consumer warps. A lane takes an item of eight columns. Where there are fewer of those than threads, several
// lanes share out the chunks of one.
class Merger {
 public:
  DEVICE Merger(const Arguments& arguments, int warp, const OwnChunks& own)
      : arguments(arguments), splits(arguments.call.splits), warp(warp), own(own) {}

  DEVICE void run() {
    if (!uniform(own.count)) return;
    ChunkRecord record = own.last;
    ROLLED while (true) {
      int previous = uniform(record.previous_slot);
      ChunkRecord next = record;
      if (previous >= 0) next = splits.records[previous];
      merge_share(record);
      if (previous < 0) break;
      record = next;
    }
    // Each chunk is counted once more when its CTA waits no longer, and the last of those counts wraps to zero.
    if (warp == 0) await_all_chunks();
    PingPong<GROUPS>{}.meet();
    ROLLED for (int i = threadIdx.x - WARPGROUP; i < own.count; i += MERGING_WARPS * WARP)
      atomicInc(reinterpret_cast<u32*>(chunk_counter(arguments.call)), own.of_all_ctas * (MERGING_WARPS + 1) - 1);
  }

 private:
  static constexpr int ITEMS = DIM_V / 8;  // in a row
  static constexpr int AT_ONCE = 8;        // chunks whose loads a lane has in flight

  struct Partial {
    float row_max = -INFINITY, row_sum = 0;
    float output[8] = {};
  };

  const Arguments& arguments;
  const Splits& splits;
  const int warp;
  const OwnChunks& own;
  bool has_waited = false;
  float largest;  // with RETURN_MAX: of the scores in the last `sum_chunks`

  // As late as possible, so that the addresses are worked out meanwhile.
  DEVICE void await_all_chunks() {
    if (!has_waited) await_count_eagerly(chunk_counter(arguments.call), own.of_all_ctas * MERGING_WARPS);
    has_waited = true;
  }

  // The order of the sums follows from the tile's own queries and chunks, as `deterministic` needs.
  DEVICE void merge_share(const ChunkRecord& record) {
    u32 items = record.rows_to_write * PACK_GQA * ITEMS, chunks = record.chunks;
    u32 spare_threads = MERGING_WARPS * WARP * chunks / max(record.queries * PACK_GQA * ITEMS, 1);
    int per_warp = uniform(WARP >> highest_bit(clamp<u32>(min(spare_threads, chunks / 2), 1, WARP)));
    u32 end = uniform(items * (record.chunk + 1) / chunks);
    ROLLED for (u32 first = uniform(items * record.chunk / chunks + warp * per_warp); first < end;
                first += MERGING_WARPS * per_warp) {
      u32 item = first + (lane_index() & (per_warp - 1));
      Place at = {int(item / ITEMS / PACK_GQA), int(item / ITEMS % PACK_GQA), record.first_slot};
      Partial total = sum_chunks(record, at, item % ITEMS, item < end && at.row < record.queries, per_warp);
      Place target = {record.row + at.row, record.head + at.head, record.batch};
      if (item < end && lane_index() < per_warp) write(total, record.units, target, item % ITEMS);
      __syncwarp();
    }
  }

  DEVICE Partial sum_chunks(const ChunkRecord& record, Place at, int item, bool exists, int per_warp) {
    int sharing = WARP >> highest_bit(per_warp), first = lane_index() >> highest_bit(per_warp);
    i64 stride = record.slot_stride * splits.partials.batch_stride / 2;
    const float* row = reinterpret_cast<const float*>(splits.partials.at(at)) + first * stride;
    int left = exists ? record.chunks - first : 0;
    float scale = record.units.exponent;
    Partial total;
    if constexpr (RETURN_MAX) largest = -INFINITY;
    await_all_chunks();
    ROLLED for (int done = 0; done < record.chunks; done += AT_ONCE * sharing) {
      Partial parts[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i, row += sharing * stride, left -= sharing) {
        load_if(left > 0, row + DIM_V, parts[i].row_max, parts[i].row_sum);
        if constexpr (RETURN_MAX) {
          float own = -INFINITY, unused = 0;
          load_if(left > 0, row + DIM_V + 2, own, unused);
          largest = fmaxf(largest, own);
        }
        load_if(left > 0, row + 8 * item, parts[i].output);
        load_if(left > 0, row + 8 * item + 4, parts[i].output + 4);
      }
      Partial sum = {total.row_max};
      UNROLL for (const Partial& part : parts) sum.row_max = fmaxf(sum.row_max, part.row_max);
      ROLLED for (int distance = per_warp; distance < WARP; distance *= 2)
        sum.row_max = fmaxf(sum.row_max, __shfl_xor_sync(ALL_LANES, sum.row_max, distance));
      add(sum, total, scale);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (i % 2 == 0 && done + i * sharing >= record.chunks) break;
        add(sum, parts[i], scale);
      }
      total = sum;
    }
    ROLLED for (int distance = per_warp; distance < WARP; distance *= 2) {
      total.row_sum += __shfl_xor_sync(ALL_LANES, total.row_sum, distance);
      if constexpr (RETURN_MAX) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
      UNROLL for (float& x : total.output) x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return total;
  }

  // The sum's row max is no lower than the part's.
  static DEVICE void add(Partial& sum, const Partial& part, float scale) {
    float factor = Reference(part.row_max, scale).factor_to(Reference(sum.row_max, scale), scale);
    sum.row_sum = fmaf(part.row_sum, factor, sum.row_sum);
    UNROLL for (int i = 0; i < 8; ++i) sum.output[i] = fmaf(part.output[i], factor, sum.output[i]);
  }

  DEVICE void write(const Partial& total, Units units, Place at, int item) const {
    RowResult result = row_result(total.row_max, total.row_sum, false, arguments.call.scoring, units, at.head);
    if (arguments.lse && item == 0) arguments.lse[arguments.call.batch.query_index(at)] = result.lse;
    if (RETURN_MAX && item == 0) {
      float* stats = stats_at(arguments.stats, arguments.call.batch.query_index(at));
      stats[2] = largest_score(largest, total.row_sum, result, units);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      int column = item / 2 * 16 + half * 8 + item % 2 * 4;
      const float* x = total.output + 2 * half;
      uint2 pairs = {round_pair(x[0] * result.factor, x[1] * result.factor),
                     round_pair(x[4] * result.factor, x[5] * result.factor)};
      if (column < arguments.out.dim) *reinterpret_cast<uint2*>(arguments.out.at(at) + column) = pairs;
    }
  }
};
