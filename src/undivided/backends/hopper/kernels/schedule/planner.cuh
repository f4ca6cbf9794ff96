// The planner warp: turns tickets into tiles and their lists, and posts them.
#pragma once
#include "common/dropout.cuh"
#include "schedule/tiles.cuh"

// A tile covers `heads` query heads in a row. With MASKS_PADDING, rows of padding are masked in every block, for a
// kernel that sums over rows; elsewhere they spoil only their own results, which are not kept.
template <int ROWS, int WIDTH, bool BY_KEYS, bool MASKS_PADDING = false> class Planner {
 public:
  DEVICE Planner(const Call& call, Board& board, int heads) : call(call), board(board), heads(heads) {
    await_previous_kernel();  // all that other warps load or store follows from a post
  }

  // Calls admit(job, tile) before it plans each tile.
  template <class Admit> DEVICE void run(const Counter counter, Admit admit) {
    // A tile of keys may take just one run of its queries. To the tickets, each run is another head.
    const u32 runs = HAS_RUNS ? call.schedule.runs : 1;
    Tickets<ROWS, BY_KEYS> tickets(call.batch, call.schedule, u32(call.batch.heads) / heads * runs);
    while (true) {
      await_request();
      int ticket = next_ticket(counter);
      Job job = tickets.find(ticket);
      if (job.rank < 0) {
        counter.retire(ticket, job.tiles);
        return close();
      }
      int head = job.head / runs * heads;
      int from = job.head % runs * call.schedule.run_length;
      // Under a causal mask, late queries and early keys cost the most.
      int index = BY_KEYS ? job.tiles - 1 - job.rank : job.rank;
      if (LISTED && ROWS == PLAN_ROWS) index = call.mask_plan.order.of(call.mask_batch[job.sequence], head)[job.rank];
      Tile planned;  // by all lanes, and so in uniform registers: the backward's planner has too few others
      admit(job, planned);
      plan(planned, job.sequence, head, index * ROWS, HAS_RUNS ? Part{from, from + call.schedule.run_length} : Part{});
      if (BY_KEYS) planned.result_head = job.head;
      post(planned);
    }
  }

  // In the place of `run`.
  DEVICE void run_with_splits() {
    SplitTickets<ROWS, WIDTH> tickets(call.batch, call.splits, call.schedule, u32(call.batch.heads) / heads);
    OwnChunks& own = board.chunks[0];
    if (elected()) own.count = 0, own.last_slot = -1;
    for (Job job; (job = tickets.next(own.of_all_ctas)).rank >= 0; tickets.draw()) {
      Tile planned;
      plan(planned, job.sequence, job.head * heads, job.rank * ROWS, {}, job.chunk);
      if (job.chunk.slot >= 0 && elected()) {
        call.splits.records[job.chunk.slot] = own.last = record(planned, job.chunk, own.last_slot);
        own.last_slot = job.chunk.slot;
        ++own.count;
      }
      post(planned, job.chunk);
      await_request();
    }
    close();
  }

  DEVICE void await_request() const { board.tile_wanted.wait(count - 1); }

  // A tile of one block, for the bias's gradient. One that sees nothing is only posted to end its patch.
  DEVICE void post_member(int sequence, int head, int row, Part block, bool is_last) {
    Tile& tile = board.tiles[count];
    __syncwarp();  // all lanes have read the last member, whose place this takes if that was not posted
    if (elected()) {
      plan(tile, sequence, head, row, block);
      tile.ends_patch = is_last;
      if constexpr (MASKED) {
        int cell = block.from / CELL;
        if (!grains(tile, cell / 32, cell, cell + CELLS_PER_GRAIN).x) make_empty(tile);
      }
    }
    __syncwarp();
    if (uniform(tile.band.end_column) || is_last) board.tiles.post(count++);
  }

  DEVICE void close() {
    if (elected()) {
      board.tiles[count].blocks = 0;
      if (SPLIT) board.tiles[count].slot = -1;
    }
    board.tiles.post(count);
  }

 private:
  // Blocks start at the first visible column, unless they must line up with a mask's cells, a bias's 16 bytes,
  // transposed values, pages, or the blocks of the tiles that they take turns with.
  static constexpr bool WHOLE_BLOCKS = MASKED || BIAS_BITS || FP8_MMA || ORDERED;
  static constexpr bool HAS_RUNS = BY_KEYS && !PACKED && !ORDERED;
  static constexpr int PLAN_ROWS = 2 * CELL;  // of a tile of a mask's plan, within one of which a listed tile lies
  static constexpr bool OWN_LINE = MASK_KEY_BLOCK > 1 && ROWS == CELL;  // and skips what only its neighbour sees
  static constexpr int GRAIN = LISTED && WIDTH < CELL ? CELL : WHOLE_BLOCKS ? WIDTH : PIECE ? PIECE : 1;

  const Call& call;
  Board& board;
  const int heads;
  u32 count = 0;   // of tiles posted
  u32 listed = 0;  // of blocks posted

  // The first CTA of a pair draws for both.
  DEVICE int next_ticket(const Counter& counter) const {
    if (!PAIRED) return counter.draw(count);
    Inbox<int>& inbox = board.ticket[0];
    if (rank_in_pair()) {
      inbox.full.expect(sizeof(int));
      inbox.full.wait(count);
      int ticket = uniform(inbox.contents);
      inbox.free.arrive_in_partner();
      return ticket;
    }
    int ticket = counter.draw(count);
    send_once(in_partner(shared_address(&inbox.contents)), ticket, in_partner(inbox.full.address()));
    inbox.free.wait(count);
    return ticket;
  }

  DEVICE void post(const Tile& planned, Chunk chunk = {}) {
    Tile& tile = board.tiles[count];
    if (elected()) tile = planned;
    __syncwarp();
    if constexpr (LISTED) post_with_list(tile, chunk);
    else board.tiles.post(count);
    ++count;
  }

  DEVICE ChunkRecord record(const Tile& tile, Chunk chunk, int previous_slot) const {
    return {tile.rows.row, tile.rows.head, tile.rows.batch, tile.band.end_row, min(tile.rows_to_write, ROWS),
            chunk.index, chunk.count, chunk.slot - chunk.index * chunk.slot_stride, chunk.slot_stride, previous_slot,
            units_of(call, tile)};
  }

  // Which of so many blocks or grains are a chunk's. Chunks differ by one at most.
  static DEVICE Span share_of(Chunk chunk, u32 all) {
    if (!SPLIT) return {0, int(all)};
    int each = all / chunk.count, rest = all % chunk.count;
    return {each * chunk.index + min(chunk.index, rest), each + (chunk.index < rest)};
  }

  // The keys become those of one query's row of the table, all of which it sees. Returns that row.
  DEVICE int follow_list(Sequence& sequence, int head, int row) const {
    int token = sequence.batch * call.batch.seq_q + sequence.queries.first + row;
    int list = call.table.list(token, u32(head) / call.batch.group);
    sequence.k_start = call.table.bounds[list].first;
    sequence.upper = sequence.k_length = call.table.bounds[list].end;
    sequence.lower = -sequence.q_length;
    return list;
  }

  DEVICE void plan(Tile& tile, int index, int head, int row, Part part = {}, Chunk chunk = {}) const {
    Sequence sequence(call.batch, index);
    if (TREE) call.tree.leave_only_causal(sequence);
    int table_row = INDEXED ? follow_list(sequence, head, row) : index;
    Span row_span = BY_KEYS ? sequence.keys : sequence.queries;
    Span column_span = BY_KEYS ? sequence.queries : sequence.keys;
    // The first queries may see no key, as under left padding. They count as padding too.
    int q_start = max(sequence.k_start + 1 - sequence.upper, 0);
    Band whole = {sequence.lower, sequence.upper, q_start, sequence.q_length, sequence.k_start, sequence.k_length};
    if (BY_KEYS) whole = whole.transposed();
    if (HAS_RUNS) {  // so that the band masks the other runs' queries, and dQ leaves them out
      whole.first_column = max(whole.first_column, part.from);
      whole.end_column = min(whole.end_column, part.to);
    }

    int first_row = max(whole.first_row, row);
    int end_row = min(whole.end_row, row + ROWS);
    int first = max(max(whole.first_column, first_row + whole.lower), part.from);
    int end = min(min(whole.end_column, end_row - 1 + whole.upper), part.to);
    int first_node = sequence.k_length - sequence.q_length;
    Positions positions = TREE ? call.tree.positions(call.batch, sequence, first_row, end_row) : Positions{};
    if (TREE) first = max(i64(first), min(positions.least - call.batch.left, i64(first_node)));
    bool empty = end_row <= first_row || end <= first;
    int column = empty ? part.from : u32(first) / GRAIN * GRAIN;
    if (SPLIT && !LISTED && !empty) {
      Span blocks = share_of(chunk, ceil_div(end - column, WIDTH));
      column += blocks.first * WIDTH;
      first = max(first, column);
      end = min(end, column + blocks.count * WIDTH);
      empty = blocks.count == 0;
    }
    if (PIECE) {
      // Pages that no row sees may have been given away, and are not followed.
      whole.first_column = first;
      whole.end_column = end;
    }

    tile.blocks = ceil_div(end - column, WIDTH);
    if (ORDERED) {  // the previous tile starts no later, so it has all of these blocks up to its end
      int previous_end = min(whole.end_column, row - 1 + whole.upper);
      bool has_previous = row > whole.first_row && previous_end > whole.first_column;
      tile.inherited = has_previous ? ceil_div(previous_end - column, WIDTH) : 0;
    }
    tile.band = {row + whole.lower - column, row + whole.upper - column, first_row - row, end_row - row,
                 whole.first_column - column, whole.end_column - column};
    Band plain = tile.band;
    if (TREE) {
      plain.first_column = clamp<i64>(positions.most - call.batch.left - column, plain.first_column, 1 << 30);
      i64 seen_by_all = min(positions.least + call.batch.right + 1, i64(first_node));
      plain.end_column = clamp<i64>(seen_by_all - column, 0, plain.end_column);
      tile.first_node = first_node;
      tile.offset = sequence.offset;
    }
    tile.full = full_blocks<WIDTH>(plain);
    if (MASKS_PADDING && end_row - first_row < ROWS) tile.full.count = 0;
    int kv_head = u32(head) / call.batch.group;
    tile.rows = {row_span.first + row, BY_KEYS ? kv_head : head, sequence.batch};
    tile.columns = {column_span.first + column, BY_KEYS ? head : kv_head, PIECE ? table_row : sequence.batch};
    tile.rows_to_write = row_span.count - row;
    tile.row = row;
    tile.column = column;
    int real_index = max(min(index, call.batch.sequences - 1), 0);
    if (ALIBI || SCORE) {
      int diagonal = clamp(row + ROWS - 1 + sequence.offset, column, end - 1);
      tile.offset = sequence.offset;
      if (!TREE) tile.deferred = BY_KEYS || empty ? 0 : tile.blocks - 1 - (diagonal - column) / WIDTH;
      if (SCORE) tile.sequence = real_index;
      else tile.slope_index = real_index * call.scoring.slope_stride;
    }
    if (MASKED) tile.mask_batch = call.mask_batch[index];
    if (DROPOUT) tile.sequence_hash = hash_sequence(*call.scoring.seed, index);
    if (FP8_CACHE || FP8_MMA) {
      auto factor = [&](const PerHead<const float>& factors) {
        return factors.data ? *factors.of(real_index, kv_head) : 1;
      };
      float of_scores = factor(call.descale_q) * factor(call.descale_k);
      float gain = call.scoring.gain * of_scores;
      bool is_ordinary = 1e-20f < gain && gain < 1e20f;
      tile.unit = is_ordinary ? gain : 1;
      tile.descale_scores = !TILE_UNITS ? of_scores : is_ordinary ? 1 : gain;
      tile.descale_values = factor(call.descale_v);
    }
    // Given a factor that it knew, ptxas 13.0 would store straight from the accumulators, and reorder them each step.
    if (SPLIT && !FP8_CACHE) tile.descale_values = 1;
    if (SPLIT) tile.slot = chunk.slot;
    if (empty) make_empty(tile);
  }

  // A tile that sees nothing gets one fully masked block beyond the tensor's end, which costs no memory traffic.
  DEVICE void make_empty(Tile& tile) const {
    tile.blocks = 1;
    tile.full.count = 0;
    tile.band.first_column = tile.band.end_column = 0;
    tile.columns.row = BY_KEYS ? call.batch.seq_q : call.batch.seq_k;
  }

  // A mask's plan is read in grains of one or two cells, each of which makes one or two blocks.
  static constexpr int CELLS_PER_GRAIN = (GRAIN + CELL - 1) / CELL;
  static constexpr int BLOCKS_PER_GRAIN = GRAIN / WIDTH;

  // One word of the tile's cells from `first` to `end`, with a bit at the first cell of each grain.
  DEVICE uint2 grains(const Tile& tile, int word, int first, int end) const {
    if (32 * word + 32 <= first || 32 * word >= end) return {0, 0};
    int head = BY_KEYS ? tile.columns.head : tile.rows.head;
    uint2 cells = OWN_LINE ? call.mask_plan.word_of_line(tile.mask_batch, head, tile.row / CELL, word)
                           : call.mask_plan.word(tile.mask_batch, head, tile.row / PLAN_ROWS, word);
    if (CELLS_PER_GRAIN == 2) cells = {(cells.x | cells.x >> 1) & 0x55555555, cells.y & cells.y >> 1};
    return {cells.x & low_bits(end - 32 * word) & ~low_bits(first - 32 * word), cells.y};
  }

  DEVICE void post_with_list(Tile& tile, Chunk chunk) {
    static_assert(!LISTED || (ROWS <= PLAN_ROWS && (WIDTH == 32 || WIDTH == 64 || WIDTH == 128)));
    int first = tile.column / CELL;
    int end = tile.band.end_column ? first + ceil_div(tile.blocks * WIDTH, CELL) : first;
    int found = 0;
    ROLLED for (int word = first / 32 + lane_index(); 32 * word < end; word += WARP)
      found += __popc(grains(tile, word, first, end).x);
    Span wanted = share_of(chunk, __reduce_add_sync(ALL_LANES, found));
    found = wanted.count;
    __syncwarp();
    if (elected()) {
      tile.blocks = found * BLOCKS_PER_GRAIN;
      if (!found) make_empty(tile);
    }
    __syncwarp();
    board.tiles.post(count);
    if (!found) return post_block({0, false});

    ROLLED for (int lowest = (end - 1) / 32 - (WARP - 1); lowest + WARP > first / 32; lowest -= WARP) {
      uint2 own = grains(tile, lowest + lane_index(), first, end);
      if (SPLIT) own.x = take_grains(own.x, wanted);
      ROLLED while (u32 busy = __ballot_sync(ALL_LANES, own.x != 0)) {
        int owner = highest_bit(busy);
        int bit = highest_bit(own.x);
        int cell = __shfl_sync(ALL_LANES, 32 * (lowest + owner) + bit, owner);
        bool partial = __shfl_sync(ALL_LANES, ~own.y >> (bit & 31) & 1, owner);
        if (lane_index() == owner) own.x ^= 1u << bit;
        UNROLL for (int i = BLOCKS_PER_GRAIN - 1; i >= 0; --i) post_block({(cell - first) * CELL / WIDTH + i, partial});
      }
    }
  }

  // Of the lanes' bits, counted from the highest of the last lane, keeps those that are wanted. `wanted` moves on.
  static DEVICE u32 take_grains(u32 bits, Span& wanted) {
    int up_to_own = Search::running_sum(__popc(bits));
    int all = __shfl_sync(ALL_LANES, up_to_own, WARP - 1);
    u32 kept = 0;
    ROLLED for (int rank = all - up_to_own - wanted.first; bits && rank < wanted.count; ++rank) {
      u32 highest = 1u << highest_bit(bits);
      kept |= rank >= 0 ? highest : 0;
      bits ^= highest;
    }
    __syncwarp();
    wanted.first -= all;
    return kept;
  }

  DEVICE void post_block(Block block) {
    board.block_taken[listed % Board::BLOCKS_AHEAD].wait(listed / Board::BLOCKS_AHEAD - 1);
    if (elected()) board.blocks[listed] = block;
    board.blocks.post(listed++);
  }
};
