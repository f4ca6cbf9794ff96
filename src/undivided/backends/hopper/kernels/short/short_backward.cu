// Attention backward for short sequences, in one launch and with the CTAs of short_forward.cu. A job has one KV head.
//
// Each warp keeps 16 rows and sweeps their columns in steps of 16, as backward.cu does both ways round: by queries for
// dQ and the bias's gradient, and then by keys for dK and dV. That takes seven products where five would do, but the
// warps exchange nothing, and a sequence of one tile is read from memory once.
//
// Shared memory: a tile each of Q, dO, K, V, the queries' statistics and the bias, which __syncthreads guards, and
// each warp's rows of O.
#include "config.cuh"
#include "backward/derivatives.cuh"
#include "short/bias_gradient.cuh"

struct Arguments { FIELDS(ShortBackwardArguments) };

using Scores = float[8];  // of a step, in one thread

// Keeps one tile of queries and one of keys, and loads only what it does not have.
class Buffers {
 public:
  const int warp_row = uniform(threadIdx.x / WARP) * WARP_ROWS;
  const PaddedRows<DIM> q, k;
  const PaddedRows<DIM_V> v, d_out;
  const PaddedRows<WIDEST> own;  // the warp's rows of O, and then of each gradient
  BiasTile bias;

  DEVICE Buffers(const Arguments& arguments, u32 start)
      : q{start}, k(q.below(tile_rows())), v{k.below(tile_rows()).start}, d_out(v.below(tile_rows())),
        own{d_out.below(tile_rows()).start + warp_row * own.PITCH}, bias(statistics() + 16 * tile_rows(), warp_row),
        arguments(arguments) {}

  DEVICE void forget() { first_query = first_key = -1; }

  // By all threads.
  DEVICE void fetch(const Job& job, const Sequence& sequence, const Band& band, int head, int query, int key) {
    const ShortCall& call = arguments.call;
    bool new_queries = (head != query_head) | (query != first_query), new_keys = key != first_key;
    bool new_bias = bias.aim(call, job.sequence, head, query, key);
    if (!(new_queries | new_keys | new_bias)) return;
    query_head = head, first_query = query, first_key = key;
    const Place queries = {sequence.queries.first, head, sequence.batch};
    const Place keys = {sequence.keys.first, job.head, sequence.batch};
    __syncthreads();
    query += warp_row, key += warp_row;
    if (new_queries && meets(query, band.first_row, band.end_row)) {
      int first = band.first_row - query, end = band.end_row - query;
      d_out.below(warp_row).load(arguments.d_out, queries.below(query), first, end);
      own.load<DIM_V>(call.out, queries.below(query), first, end);
      q.below(warp_row).load(call.q, queries.below(query), first, end);
    }
    if (new_keys && meets(key, band.first_column, band.end_column)) {
      int first = band.first_column - key, end = band.end_column - key;
      k.below(warp_row).load(call.k, keys.below(key), first, end);
      v.below(warp_row).load(call.v, keys.below(key), first, end);
    }
    if (new_bias) bias.load(call);
    if (new_queries) return preprocess(band, queries);
    await_copies<0>();
    __syncthreads();
  }

  // These two take a step whose queries start at one of the tile's (see backward/statistics.cuh).
  template <bool BY_KEYS> DEVICE void read_statistics(float2 (&shift_and_delta)[8], int query) const {
    UNROLL for (int i = 0; i < 8; ++i)
      shift_and_delta[i] = in_shared<float2>(statistics() + 8 * first_own<BY_KEYS>(query))[further<BY_KEYS>(i)];
  }

  template <bool BY_KEYS> DEVICE void subtract_bases(Scores& s, int query) const {
    if (!has_base) return;
    UNROLL for (int i = 0; i < 8; ++i)
      s[i] -= in_shared<float>(bases() + 4 * first_own<BY_KEYS>(query))[further<BY_KEYS>(i)];
  }

 private:
  const Arguments& arguments;
  int query_head = 0, first_query, first_key;
  bool has_base;  // some query of the tile

  DEVICE u32 statistics() const { return d_out.below(tile_rows()).start + tile_rows() * own.PITCH; }
  DEVICE u32 bases() const { return statistics() + 8 * tile_rows(); }
  // The query of a thread's first score, and how much further that of another is.
  template <bool BY_KEYS> static DEVICE int first_own(int query) {
    return query + (BY_KEYS ? lane_index() % 4 * 2 : lane_index() / 4);
  }
  template <bool BY_KEYS> static DEVICE int further(int i) { return BY_KEYS ? column_of(i) : 8 * half_of(i); }

  // Waits for the copies. Meanwhile, the first two lanes of each quad read the statistics of one of its rows each.
  DEVICE void preprocess(const Band& band, Place origin) {
    int half = lane_index() % 2, row = warp_row + lane_index() / 4 + 8 * half;
    bool writes = lane_index() % 4 < 2, exists = writes & band.has_row(first_query + row);
    i64 index = arguments.call.batch.query_index(origin.below(first_query + row));
    float2 saved = {0, INFINITY};
    int d_lse = 0;
    load_if(exists, &arguments.stats[index].x, saved.x, saved.y);
    load_if(exists && arguments.d_lse, reinterpret_cast<const int*>(arguments.d_lse + index), d_lse);
    await_copies<0>();
    __syncwarp();
    // The diagonal of O dO^T.
    float dots[2] = {};
    UNROLL for (int column = 0; column < DIM_V; column += MMA_DEPTH) {
      Square a = own.left_operand(column), b = d_out.below(warp_row).left_operand(column);
      UNROLL for (int i = 0; i < 4; ++i) {
        float2 x = widen_pair(a.pairs[i]), y = widen_pair(b.pairs[i]);
        dots[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, dots[i % 2]));
      }
    }
    UNROLL for (float& dot : dots) dot = quad_sum(dot);
    float delta = saved.y == INFINITY ? 0 : (half ? dots[1] : dots[0]) - __int_as_float(d_lse);
    if (writes) *in_shared<float2>(statistics() + 8 * row) = {saved.y, delta};
    if (writes) *in_shared<float>(bases() + 4 * row) = saved.x;
    store_if(exists && arguments.delta, arguments.delta + index, delta);
    has_base = uniform(__syncthreads_or(saved.x != 0));
  }
};

// A warp's 16 rows of dQ, dK or dV.
template <int COLUMNS> struct Accumulator {
  float sum[COLUMNS / 2] = {};

  // For a tile whose place counts from the start of a span.
  DEVICE void write(const Rows& tensor, const Buffers& buffers, float factor, const Band& band, Span span, Place tile) {
    int row = tile.row + buffers.warp_row;
    zero_rows_if(sum, {!band.has_row(row + lane_index() / 4), !band.has_row(row + lane_index() / 4 + 8)});
    auto pair = [&](int i) { return round_pair(sum[2 * i] * factor, sum[2 * i + 1] * factor); };
    buffers.own.write<COLUMNS>(pair, tensor, tile.below(span.first + buffers.warp_row), span.count - row);
  }
};

// Calls use(P, dS, column in the block) for each step of one query head and the tile of rows from `row`.
template <bool BY_KEYS, class Use>
DEVICE void sweep(const Arguments& arguments, Buffers& buffers, const Job& job, const Sequence& sequence, int head,
                  int row, Use use) {
  const Scoring& scoring = arguments.call.scoring;
  const Band of_queries = band_of(sequence), band = BY_KEYS ? of_queries.transposed() : of_queries;
  const Reach reach(band, row, tile_rows());
  const ShortScorer<BY_KEYS> scorer(arguments.call, band, job.sequence, sequence.offset, head, row, buffers.warp_row);
  const ShortBiasGradient dbias(arguments.dbias, arguments.call, job.sequence, head, row + buffers.warp_row);
  ROLLED for (int block = reach.first_block(); block < reach.end; block += tile_rows()) {
    buffers.fetch(job, sequence, of_queries, head, BY_KEYS ? block : row, BY_KEYS ? row : block);
    const HeldRows<DIM> qk((BY_KEYS ? buffers.k : buffers.q).below(buffers.warp_row));
    const HeldRows<DIM_V> vdo((BY_KEYS ? buffers.v : buffers.d_out).below(buffers.warp_row));
    const int end = scorer.reach.end_of_steps(block);
    ROLLED for (int column = scorer.reach.first_step(block); column < end; column += WARP_ROWS) {
      Scores p, ds, capped;
      dot_rows(p, qk, (BY_KEYS ? buffers.q : buffers.k).below(column - block));
      dot_rows(ds, vdo, (BY_KEYS ? buffers.d_out : buffers.v).below(column - block));
      const int query = BY_KEYS ? column - block : buffers.warp_row;
      float2 shift_and_delta[8];
      buffers.read_statistics<BY_KEYS>(shift_and_delta, query);
      scorer.softcap(p);
      UNROLL for (int i = 0; i < 8; ++i) capped[i] = p[i];
      scorer.template modify_and_mask<DBIAS && !BY_KEYS>(p, buffers.bias, block, column);
      buffers.subtract_bases<BY_KEYS>(p, query);
      UNROLL for (int i = 0; i < 8; ++i) p[i] = exp2_approx(fmaf(p[i], scoring.units.exponent, -shift_and_delta[i].x));
      DropoutGradient::mark(p, [&] { return scorer.template dropout<WARP_ROWS>(column); });
      UNROLL for (int i = 0; i < 8; ++i) {
        float probability = DropoutGradient::unmark(p[i]);
        p[i] = DropoutGradient::apply(p[i], probability, scoring);
        ds[i] = DropoutGradient::ds(probability, p[i], ds[i], shift_and_delta[i].y);
      }
      if (DBIAS && !BY_KEYS) dbias.add(ds, column);
      UNROLL for (int i = 0; i < 8; ++i) SoftcapGradient::chain(ds[i], capped[i]);
      use(p, ds, column - block);
    }
  }
}

DEVICE void run_queries(const Arguments& arguments, Buffers& buffers, const Job& job, const Sequence& sequence,
                        int head, int row) {
  Accumulator<DIM> dq;
  sweep<false>(arguments, buffers, job, sequence, head, row, [&](const Scores&, const Scores& ds, int key) {
    add_product(dq.sum, ds, buffers.k.below(key));
  });
  float scale = arguments.call.scoring.scale;
  dq.write(arguments.dq, buffers, scale, band_of(sequence), sequence.queries, {row, head, sequence.batch});
}

DEVICE void run_keys(const Arguments& arguments, Buffers& buffers, const Job& job, const Sequence& sequence, int row) {
  Accumulator<DIM> dk;
  Accumulator<DIM_V> dv;
  const int group = arguments.call.batch.group;
  // The last head's queries are still in the buffers.
  ROLLED for (int head = (job.head + 1) * group - 1; head >= job.head * group; --head) {
    sweep<true>(arguments, buffers, job, sequence, head, row, [&](const Scores& p, const Scores& ds, int query) {
      add_product(dv.sum, p, buffers.d_out.below(query));
      add_product(dk.sum, ds, buffers.q.below(query));
    });
  }
  const Band band = band_of(sequence).transposed();
  float scale = arguments.call.scoring.scale;
  dk.write(arguments.dk, buffers, scale, band, sequence.keys, {row, job.head, sequence.batch});
  dv.write(arguments.dv, buffers, 1, band, sequence.keys, {row, job.head, sequence.batch});
}

extern "C" __global__ void __maxnreg__(REGISTERS) KERNEL(const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 memory[];
  const ShortCall& call = arguments.call;
  Buffers buffers(arguments, shared_address(memory));
  await_previous_kernel();
  ROLLED for (u32 index = blockIdx.x; index < call.jobs.count; index += gridDim.x) {
    const Job job = call.jobs.find(index, call.batch);
    const Sequence sequence = uniform_sequence(call.batch, job.sequence);
    const int end_of_queries = min(job.end, job.has_queries * sequence.queries.count);
    const int end_of_keys = min(job.end, job.has_keys * sequence.keys.count);
    buffers.forget();
    ROLLED for (int row = job.first; row < max(end_of_queries, end_of_keys); row += tile_rows()) {
      ROLLED for (int member = 0; row < end_of_queries && member < call.batch.group; ++member)
        run_queries(arguments, buffers, job, sequence, job.head * call.batch.group + member, row);
      if (row < end_of_keys) run_keys(arguments, buffers, job, sequence, row);
    }
  }
}
