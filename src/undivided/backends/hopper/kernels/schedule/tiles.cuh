// A tile is the rows that a CTA keeps, and the list of blocks of columns that they see. Rows are queries and columns
// keys, or with BY_KEYS the other way round. The planner warp posts tiles on a board, and every other warp walks
// each tile's list from its last block to its first.
//
// Without a mask, the list is a range. With one (LISTED), the planner posts the blocks one by one.
#pragma once
#include "common/call.cuh"
#include "common/masking.cuh"
#include "common/partner.cuh"
#include "common/pipes.cuh"

struct Tile {
  int blocks;           // in the list; 0 ends the CTA's work
  FullBlocks full;
  Band band;
  Place rows, columns;  // of the first of each, in their tensors
  int rows_to_write;    // from the first row to the end of its sequence's padding
  int row, column;      // of the first of each, in their sequence
  int offset;           // a query's position less its row
  union {
    int deferred;       // so many blocks beyond the diagonal come last, since scores that fade with distance peak there
    int first_node;     // with TREE, which defers none: the key that is node 0
  };
  union {
    int slope_index;    // of the sequence's first head
    int sequence;       // with SCORE
  };
  int mask_batch;
  u32 sequence_hash;
  float descale_scores;
  union {
    float descale_values;
    int result_head;    // with BY_KEYS: of dK and dV, where tiles that share their keys write apart
  };
  union {
    float unit;         // with TILE_UNITS, in place of the call's
    int inherited;      // with ORDERED: so many of its lowest blocks are also the previous tile's
  };
  union {
    int slot;           // with SPLIT: for the result of a chunk of the keys, or -1
    int progress_unit;  // with BACKGROUND: see background.cuh
    int ends_patch;     // with WANT_DBIAS: of the bias's gradient
  };
};

// With FP8, an instruction for each score costs too much, so a tile's factors join the softmax's scale if they can.
constexpr bool TILE_UNITS = (FP8_MMA || FP8_CACHE) && !PRESCALE;

DEVICE Units units_of(const Call& call, const Tile& tile) {
  return TILE_UNITS ? Units{tile.unit, tile.unit * LOG2_E} : call.scoring.units;
}

// With SPLIT: a CTA's jobs that were chunks, whose records link from the last to the first.
struct OwnChunks {
  ChunkRecord last;
  int last_slot, count, of_all_ctas;
};

// `index` counts from the tile's first column. A partial block needs the mask's bits, whatever the band does.
struct alignas(8) Block { int index, partial; };

// A ring of posts from the planner. No reader lags so far that a slot would need to be released.
template <class T, int SLOTS> struct Posts {
  T items[SLOTS];
  Barrier posted[SLOTS];

  DEVICE void init() {
    for (Barrier& barrier : posted) barrier.init(1);
  }
  DEVICE T& operator[](u32 count) { return items[count % SLOTS]; }
  DEVICE void post(u32 count) { posted[count % SLOTS].arrive(); }
  DEVICE const T& await(u32 count) {
    __syncwarp();  // puts all lanes' reads of earlier posts before this warp's next arrival, and so before their reuse
    posted[count % SLOTS].wait(count / SLOTS);
    return (*this)[count];
  }
};

// The planner stays only a little ahead of the warp that runs furthest ahead, the leader. A CTA thus claims its next
// tile as late as it can, which balances the load.
struct Board {
  static constexpr int MOST_STAGES = 4;  // the slowest warp lags the leader by up to 4 more tiles or blocks
  static constexpr int BLOCKS_AHEAD = 4;
  Posts<Tile, 8> tiles;
  Posts<Block, 16> blocks;
  Barrier tile_wanted;
  Barrier block_taken[BLOCKS_AHEAD];
  int scratch;  // see warm_sector
  Array<OwnChunks, SPLIT> chunks;  // complete with the last post
  Array<Inbox<int>, PAIRED> ticket;  // from the first CTA of a pair to the second

  DEVICE void init() {
    tiles.init();
    tile_wanted.init(1);
    if constexpr (PAIRED) ticket[0].init(1);
    if (!LISTED) return;
    blocks.init();
    for (Barrier& barrier : block_taken) barrier.init(1);
  }
};

// One warp's place in the lists. `left` counts the blocks of the tile that come after this one.
struct ListReader {
  u32 taken = 0;

  DEVICE Block peek(Board& board, const Tile& tile, int left) const {
    if (!LISTED && (ALIBI || SCORE) && !TREE)
      return {uniform(left < tile.deferred ? tile.blocks - 1 - left : left - tile.deferred), MASKED};
    if (!LISTED) return {left, MASKED};
    Block block = board.blocks.await(taken);
    return {uniform(block.index), uniform(block.partial)};
  }

  // Calls visit(block, head) for each block of a tile, and each of `heads` heads.
  template <class Visit> DEVICE void walk(Board& board, const Tile& tile, int heads, bool leads, Visit visit) {
    constexpr int NOTICE = 2;  // blocks of work that overlap the planning of the next tile and the load of its rows
    int blocks = uniform(tile.blocks);
    ROLLED for (int left = blocks - 1; left >= 0; --left, ++taken) {
      Block block = peek(board, tile, left);
      if (leads && LISTED) board.block_taken[taken % Board::BLOCKS_AHEAD].arrive();
      if (leads) board.tile_wanted.arrive((left == NOTICE) | ((left < NOTICE) & (left == blocks - 1)));
      ROLLED for (int head = 0; head < heads; ++head) visit(block, head);
    }
  }
};

// A block's rows in a streamed tensor. Those from `first` to `end` belong to the sequence.
struct Streamed {
  Place at;
  int first, end;
  const Tile& tile;
  Block block;

  template <int ROWS, int WIDTH, bool BY_KEYS> DEVICE void warm_mask(const Call& call, Board& board) const {
    if (!LISTED || !block.partial) return;
    int column = tile.column + block.index * WIDTH;
    Place queries = {BY_KEYS ? column : tile.row, BY_KEYS ? at.head : tile.rows.head, tile.mask_batch};
    int key = min(BY_KEYS ? tile.row : column, call.batch.seq_k - 1);
    call.mask.warm<BY_KEYS ? WIDTH : ROWS, BY_KEYS ? ROWS : WIDTH>(queries, key, call.batch.seq_q, call.batch.seq_k,
                                                                   shared_address(&board.scratch));
  }
};

// A producer's loop: calls visit(streamed rows, ring) for every block and head of every tile.
template <int WIDTH, int SLOTS, class Visit>
DEVICE void stream_blocks(Board& board, int heads, bool leads, Visit visit) {
  static_assert(SLOTS <= Board::MOST_STAGES);
  Ring<SLOTS> ring;
  ListReader list;
  for (u32 count = 0;; ++count) {
    const Tile& tile = board.tiles.await(count);
    if (!uniform(tile.blocks)) return LISTED ? await_copies<0>() : void();  // those of `warm_mask`
    list.walk(board, tile, heads, leads, [&](Block block, int head) {
      int column = block.index * WIDTH;
      Place at = {tile.columns.row + column, tile.columns.head + head, tile.columns.batch};
      visit(Streamed{at, tile.band.first_column - column, tile.band.end_column - column, tile, block}, ring);
      ring.advance();
    });
  }
}
