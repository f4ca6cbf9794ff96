// Turns one query's `indices` into a row of a table like that of a paged cache, which holds only what the query sees.
// An entry of the table is a piece of so many neighbouring keys, as the row of its first among all of K's.
//
// Lengths, causal and a window leave a range of keys, so at most two pieces are partly visible. Those take the first
// and the last place, and the visible keys of the table's row are a range too.
#include "config.cuh"
#include "common/sequences.cuh"
#include "forward/pages.cuh"
#include "topk/lists.cuh"

constexpr int ROUNDS = 8;  // of a warp, whose loads are in flight together

struct Lists {
  FIELDS(Lists)

  // Negative if it is empty.
  DEVICE int entry(Place query, int index) const {
    const int* at = words + query.batch * batch_stride + query.row * row_stride + query.head * head_stride;
    at += index * entry_stride;
    int low = -1, high = 0;
    load_if(index < count, at, low);
    load_if(index < count && is_wide, at + 1, high);
    return high ? -1 : low;
  }
};

struct Arguments { FIELDS(CompactArguments) };

// The last that starts at or before a row, or -1.
DEVICE int sequence_of(const Batch& batch, int row) {
  int low = -1, high = batch.sequences + 1;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    (batch.cu_seqlens_q[middle] <= row ? low : high) = middle;
  }
  return low;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Arguments arguments) {
  __shared__ int found_by_warp[WARPS], first_piece, last_piece;
  constexpr int NONE = -2;  // -1 is a page that does not exist
  const auto& [lists, batch, pages, table] = arguments;
  const int warp = threadIdx.x / WARP, token = blockIdx.x % table.queries;
  const Place query = {token % batch.seq_q, int(blockIdx.x / table.queries), token / batch.seq_q};
  if (threadIdx.x == 0) first_piece = last_piece = NONE;
  await_previous_kernel();

  const int index = PACKED ? sequence_of(batch, query.row) : query.batch;
  const Sequence sequence(batch, index);
  const int i = query.row - sequence.queries.first, piece = table.piece;
  const bool exists = u32(i) < u32(sequence.q_length);
  const int from = exists ? max(sequence.k_start, i + sequence.lower) : 0;
  const int to = exists ? min(sequence.k_length, i + sequence.upper) : 0;
  const int origin = sequence.batch * table.kv_rows + sequence.keys.first;  // without pages
  const u32 per_entry = ceil_div(lists.span, piece), pieces = from < to ? table.width - 2 : 0;
  const int* const own_pages = pages.table + i64(index) * pages.per_sequence;  // with PIECE
  int* const row = table.pieces + i64(blockIdx.x) * table.width;

  int whole = 0;  // pieces so far
  for (u32 start = 0; start < pieces; start += THREADS * ROUNDS) {
    int keys[ROUNDS], rows[ROUNDS];
    u32 own = start + warp * WARP * ROUNDS + lane_index();
    UNROLL for (int r = 0; r < ROUNDS; ++r) keys[r] = lists.entry(query, (own + r * WARP) / per_entry);
    UNROLL for (int r = 0; r < ROUNDS; ++r) {
      i64 key = i64(keys[r]) * lists.span + (own + r * WARP) % per_entry * piece;
      keys[r] = keys[r] >= 0 && key < to && key + piece > from ? key : -1;
      rows[r] = PIECE ? -1 : origin + keys[r];
      if (PIECE) load_if(keys[r] >= 0, own_pages + u32(keys[r]) / pages.size, rows[r]);
    }
    __syncthreads();
    u32 are_whole[ROUNDS];
    int found = 0;
    UNROLL for (int r = 0; r < ROUNDS; ++r) {
      if (PIECE) rows[r] = u32(rows[r]) < pages.count ? rows[r] * pages.size + keys[r] % pages.size : -1;
      bool is_whole = keys[r] >= from && keys[r] + piece <= to;
      if (keys[r] >= 0 && !is_whole) (keys[r] < from ? first_piece : last_piece) = rows[r];
      are_whole[r] = __ballot_sync(ALL_LANES, is_whole);
      found += __popc(are_whole[r]);
    }
    if (lane_index() == 0) found_by_warp[warp] = found;
    __syncthreads();
    int place = 1 + whole;
    UNROLL for (int other = 0; other < WARPS; ++other) {
      place += other < warp ? found_by_warp[other] : 0;
      whole += found_by_warp[other];
    }
    UNROLL for (int r = 0; r < ROUNDS; ++r) {
      if (are_whole[r] >> lane_index() & 1) row[place + __popc(are_whole[r] & low_bits(lane_index()))] = rows[r];
      place += __popc(are_whole[r]);
    }
  }

  for (int place = whole + 2 + threadIdx.x; place < table.width; place += THREADS) row[place] = -1;
  if (threadIdx.x > 0) return;
  row[0] = max(first_piece, -1);
  row[whole + 1] = max(last_piece, -1);
  int first = first_piece == NONE ? piece : from % piece;
  int end = (whole + 1) * piece + (last_piece == NONE ? 0 : to % piece);
  if (first_piece != NONE && to < from - first + piece) end = to % piece;
  table.bounds[blockIdx.x] = {first, end, origin + from, origin + to,
                              origin + sequence.k_start, origin + sequence.k_length};
}
