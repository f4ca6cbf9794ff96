// Attention forward for short sequences, which wait for memory and would leave most of a tile of forward.cu empty.
//
// A CTA has a warp for every 16 queries of a typical sequence, so that most are a single tile with a single block of
// keys. All its warps load, and then each multiplies by itself. Nothing is pipelined: the SM's other CTAs fill the
// waits. A longer sequence takes several tiles and blocks.
//
// Shared memory: a tile each of K, V and the bias, which __syncthreads guards, and each warp's rows of Q.
#include "config.cuh"
#include "forward/reference.cuh"
#include "short/scorer.cuh"

constexpr int WIDE_STEP = 64;  // keys, which share the cost of a new row max

struct Arguments { FIELDS(ShortForwardArguments) };

struct Buffers {
  const int warp_row = uniform(threadIdx.x / WARP) * WARP_ROWS;
  PaddedRows<DIM> k;
  PaddedRows<DIM_V> v;
  PaddedRows<WIDEST> own;  // the warp's rows of Q, and then of the output
  BiasTile bias;

  DEVICE explicit Buffers(u32 start)
      : k{start}, v{k.below(tile_rows()).start}, own{v.below(tile_rows()).start + warp_row * own.PITCH},
        bias(own.below(tile_rows() - warp_row).start, warp_row) {}
};

// The online softmax and the output of a warp's 16 queries.
class Output {
 public:
  template <int WIDTH>
  DEVICE void add_step(const Scoring& scoring, const Buffers& buffers, const ShortScorer<false>& scorer, int block,
                       int column) {
    float s[WIDTH / 2];
    dot_rows(s, buffers.own, buffers.k.below(column - block));
    scorer.softcap(s);
    scorer.modify_and_mask(s, buffers.bias, block, column);
    exponentiate(s, scoring.units.exponent);
    if (DROPOUT) scorer.dropout<WIDTH>(column).for_each([&](int i, bool kept) { s[i] = kept ? s[i] : 0; });
    add_product(sum, s, buffers.v.below(column - block));
  }

  // For the tile from `row` of a sequence, which lies at `origin` and has so many rows.
  DEVICE void write(const Arguments& arguments, const Buffers& buffers, const Band& band, Place origin, int row,
                    int count) {
    const ShortCall& call = arguments.call;
    const int group_row = row + row_of_group(), warp_row = row + buffers.warp_row;
    RowResult results[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      bool is_padding = !band.has_row(group_row + fragment_row(half));
      results[half] =
          row_result(row_max[half], quad_sum(row_sum[half]), is_padding, call.scoring, call.scoring.units, origin.head);
    }
    zero_rows_if(sum, {results[0].fully_masked, results[1].fully_masked});
    OwnRows rows = own_rows(origin.below(group_row), count - group_row);
    if (arguments.lse) write_statistics(arguments.lse, arguments.stats, call.batch, rows, results);
    auto pair = [&](int i) {
      return round_pair(sum[2 * i] * results[i % 2].factor, sum[2 * i + 1] * results[i % 2].factor);
    };
    buffers.own.write<DIM_V>(pair, call.out, origin.below(warp_row), count - warp_row);
  }

 private:
  float row_max[2] = {-INFINITY, -INFINITY};
  float row_sum[2] = {};  // over this thread's columns
  float sum[DIM_V / 2] = {};

  template <int N> DEVICE void exponentiate(float (&s)[N], float scale) {
    float new_max[2] = {row_max[0], row_max[1]}, base[2], offset[2], rescale[2];
    UNROLL for (int i = 0; i < N; ++i) new_max[half_of(i)] = fmaxf(new_max[half_of(i)], s[i]);
    UNROLL for (int half = 0; half < 2; ++half) {
      Reference before(row_max[half], scale), after(row_max[half] = quad_max(new_max[half]), scale);
      base[half] = after.base, offset[half] = after.offset;
      row_sum[half] *= rescale[half] = before.factor_to(after, scale);
    }
    UNROLL for (int i = 0; i < DIM_V / 2; ++i) sum[i] *= rescale[half_of(i)];
    if (__any_sync(ALL_LANES, base[0] != 0 || base[1] != 0)) {
      UNROLL for (int i = 0; i < N; ++i) s[i] -= base[half_of(i)];
    }
    UNROLL for (int i = 0; i < N; ++i)
      row_sum[half_of(i)] += s[i] = exp2_approx(fmaf(s[i], scale, -offset[half_of(i)]));
  }
};

// For the sequence of this index.
DEVICE void run_tile(const Arguments& arguments, Buffers& buffers, int index, const Sequence& sequence, int head,
                     int row) {
  const ShortCall& call = arguments.call;
  const Band band = band_of(sequence);
  const Reach reach(band, row, tile_rows());
  const Place queries = {sequence.queries.first, head, sequence.batch};
  const Place keys = {sequence.keys.first, int(u32(head) / call.batch.group), sequence.batch};
  const ShortScorer<false> scorer(call, band, index, sequence.offset, head, row, buffers.warp_row);
  Output output;
  ROLLED for (int block = reach.first_block(); block < reach.end; block += tile_rows()) {
    __syncthreads();
    const int query = row + buffers.warp_row, key = block + buffers.warp_row;
    if (block <= reach.first && meets(query, band.first_row, band.end_row))
      buffers.own.load<DIM>(call.q, queries.below(query), band.first_row - query, band.end_row - query);
    if (meets(key, reach.first, reach.end)) {
      buffers.k.below(buffers.warp_row).load(call.k, keys.below(key), reach.first - key, reach.end - key);
      buffers.v.below(buffers.warp_row).load(call.v, keys.below(key), reach.first - key, reach.end - key);
    }
    if (buffers.bias.aim(call, index, head, row, block)) buffers.bias.load(call);
    await_copies<0>();
    __syncthreads();
    int column = scorer.reach.first_step(block), end = scorer.reach.end_of_steps(block);
    ROLLED for (; column + WIDE_STEP <= end; column += WIDE_STEP)
      output.add_step<WIDE_STEP>(call.scoring, buffers, scorer, block, column);
    ROLLED for (; column < end; column += WARP_ROWS)
      output.add_step<WARP_ROWS>(call.scoring, buffers, scorer, block, column);
  }
  output.write(arguments, buffers, band, queries, row, sequence.queries.count);
}

extern "C" __global__ void __maxnreg__(REGISTERS) KERNEL(const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 memory[];
  const ShortCall& call = arguments.call;
  Buffers buffers(shared_address(memory));
  await_previous_kernel();
  ROLLED for (u32 index = blockIdx.x; index < call.jobs.count; index += gridDim.x) {
    const Job job = call.jobs.find(index, call.batch);
    const Sequence sequence = uniform_sequence(call.batch, job.sequence);
    ROLLED for (int row = job.first; row < min(job.end, sequence.queries.count); row += tile_rows()) {
      ROLLED for (int head = job.head; head < job.head + call.jobs.run; ++head)
        run_tile(arguments, buffers, job.sequence, sequence, head, row);
    }
  }
}
