// A consumer warpgroup's end of a tile: normalises its columns of the output, and writes them with the LSE.
#pragma once
#include "forward/merging.cuh"
#include "forward/producers.cuh"
#include "forward/softmax.cuh"

template <int FIRST_COLUMN> class Epilogue {
 public:
  using Output = float[OUT_DIM / 2];

  DEVICE Epilogue(const Arguments& arguments, Shared& shared, int group)
      : arguments(arguments), shared(shared), group(group) {}

  // `rounded_sums` goes with ROUNDED_SUMS.
  DEVICE void write(u32 finished, Output& output, const SoftmaxState& state, RoundedSums* rounded_sums = nullptr) {
    const Tile& tile = shared.board.tiles[finished];
    if (SPLIT && uniform(tile.slot) >= 0) return write_partial(finished, output, state);
    Units units = units_of(arguments.call, tile);
    int first = group * GROUP_SPAN;
    OwnRows rows = own_rows(tile.rows.below(first), tile.rows_to_write - first);
    float descale = FP8_CACHE || FP8_MMA ? tile.descale_values : 1;
    float sums[2], largest[2] = {};
    RowResult results[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      bool is_padding = !tile.band.has_row(first + own_row(half));
      sums[half] = quad_sum(state.row_sum[half]);
      int head = rows.at[half].head;
      auto result_of = [&](float sum) {
        return row_result(state.row_max[half], sum, is_padding, arguments.call.scoring, units, head);
      };
      results[half] = result_of(ROUNDED_SUMS ? rounded_sums->take(half) : sums[half]);
      if (ROUNDED_SUMS) results[half].lse = result_of(sums[half]).lse;
      results[half].factor *= descale;
      if (RETURN_MAX) largest[half] = largest_score(quad_max(state.largest[half]), sums[half], results[half], units);
    }
    zero_rows_if(output, {results[0].fully_masked, results[1].fully_masked});
    if (FIRST_COLUMN == 0 && !rank_in_pair() && arguments.lse)
      write_statistics(arguments.lse, arguments.stats, arguments.call.batch, rows, results, {largest[0], largest[1]});
    auto pair = [&](int i) {
      return round_pair(output[2 * i] * results[i % 2].factor, output[2 * i + 1] * results[i % 2].factor);
    };
    if (PACKED ? uniform(is_staged(tile, group)) : STAGED) {
      auto& stage = shared.q[finished % Q_BUFFERS][group];
      stage.write<OUT_DIM>(stage.own_start(), pair);
      publish_shared();
    } else {
      arguments.out.from_column(FIRST_COLUMN + rank_in_pair() * DIM_V).write<OUT_DIM>(pair, rows);
    }
    if (STAGED) shared.q_pipe[group].release(QueryRing::at(finished));
  }

 private:
  const Arguments& arguments;
  Shared& shared;
  const int group;
  int uncounted = 0;  // chunks

  // A count waits for the stores, so a run of chunks is counted at its end.
  DEVICE void write_partial(u32 finished, Output& output, const SoftmaxState& state) {
    const Tile& tile = shared.board.tiles[finished];
    int first = group * GROUP_SPAN;
    float2 max_and_sum[2];
    bool fully_masked[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      float sum = quad_sum(state.row_sum[half]);
      fully_masked[half] = (sum == 0) | !tile.band.has_row(first + own_row(half));
      max_and_sum[half] = fully_masked[half] ? float2{-INFINITY, 0} : float2{state.row_max[half], sum};
      if (RETURN_MAX) {
        float largest = quad_max(state.largest[half]);
        if (lane_index() % 4 == 1 && !fully_masked[half]) max_and_sum[half].x = largest;
      }
    }
    zero_rows_if(output, fully_masked);
    write_chunk(arguments.call.splits, own_rows({first, 0, tile.slot}, tile.band.end_row - first), FIRST_COLUMN, output,
                tile.descale_values, max_and_sum);
    ++uncounted;
    if (uniform(shared.board.tiles.await(finished + 1).slot) >= 0) return;
    count_up(chunk_counter(arguments.call), uncounted);
    uncounted = 0;
  }
};
