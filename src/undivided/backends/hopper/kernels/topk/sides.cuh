// What a run of topk_backward.cu keeps and what it streams, for each of the two ways round.
//
// A side has `blocks`, and gives the places of its tile's rows. `find` starts to read what a column is, a block ahead
// of `locate`, which gives its place and the row of the sum to which its gradient goes.
#pragma once
#include "common/matrix.cuh"
#include "common/sequences.cuh"
#include "topk/lists.cuh"

struct SavedStatistics { FIELDS(SavedStatistics) };
struct Arguments { FIELDS(TopkBackwardArguments) };

constexpr Place NOWHERE = {0, 0, -1};

// Of a block, in shared memory. All but `sum_row` are for BY_KEYS, where a column is one head of a query.
struct alignas(8) Column {
  float2 base_and_shift;
  int2 visible;  // the rows of K that it may see
  float delta;
  int sum_row;  // -1 for a column that does not exist
};

struct Located {
  Place at;
  int sum_row;
};

// Up to TILE_ROWS heads of one query, and the keys of its list. That is a CTA's only run.
class QuerySide {
 public:
  int blocks;

  DEVICE explicit QuerySide(const Arguments& arguments) : arguments(arguments) {
    const ListTable& table = arguments.table;
    const Batch& batch = arguments.batch;
    u32 tiles = ceil_div(batch.group, TILE_ROWS), first_head = blockIdx.x % tiles * TILE_ROWS;
    int token = blockIdx.x / tiles % table.queries;
    kv_head = blockIdx.x / tiles / table.queries;
    heads = min(batch.group - first_head, TILE_ROWS);
    query = {token % batch.seq_q, int(kv_head * batch.group + first_head), token / batch.seq_q};
    list = table.list(token, kv_head);
    first = table.bounds[list].first, end = table.bounds[list].end;
    blocks = uniform(ceil_div(end - first, BLOCK));
  }

  DEVICE bool next_run() { return runs++ == 0; }

  DEVICE Place row(int index) const {
    return index < heads ? Place{query.row, query.head + index, query.batch} : NOWHERE;
  }

  DEVICE int find(int column) const {
    int piece = -1;
    const int* pieces = arguments.table.pieces + i64(list) * arguments.table.width;
    load_if(first + column < end, pieces + u32(first + column) / arguments.table.piece, piece);
    return piece;
  }

  DEVICE Located locate(int column, int found) const {
    if (found < 0) return {NOWHERE, -1};
    int key = found + u32(first + column) % arguments.table.piece;
    return {arguments.table.place(key, kv_head), key * arguments.kv_heads + kv_head};
  }

 private:
  const Arguments& arguments;
  Place query;
  int kv_head, heads, list, first, end, runs = 0;
};

// A piece of 64 keys, and all heads of the queries that list it. A CTA takes CHUNK entries of the sorted table, in
// which each piece is a run.
class KeySide {
 public:
  int blocks, first_key, kv_head;

  DEVICE explicit KeySide(const Arguments& arguments) : arguments(arguments) {
    const ListTable& table = arguments.table;
    u32 entries = table.queries * table.width, chunks = ceil_div<u32>(entries, CHUNK);
    kv_head = blockIdx.x / chunks;
    i64 origin = i64(table.list(0, kv_head)) * table.width + blockIdx.x % chunks * CHUNK;
    pieces = arguments.sorted_pieces + origin, places = arguments.sorted_places + origin;
    count = min(entries - blockIdx.x % chunks * CHUNK, CHUNK);
    end = after(-1);
  }

  DEVICE bool next_run() {
    if ((first = end) == count) return false;
    first_key = uniform(pieces[first]);
    end = after(first_key);
    blocks = ceil_div((end - first) * arguments.batch.group, BLOCK);
    const ListBounds& bounds = bounds_of(u32(places[first]) / arguments.table.width);
    keys = {bounds.sequence_from, bounds.sequence_to};
    return true;
  }

  // Rows outside the sequence may hold NaN, which even a dS of 0 would pass on.
  DEVICE Place row(int index) const {
    int key = first_key + index;
    return keys.x <= key && key < keys.y ? arguments.table.place(key, kv_head) : NOWHERE;
  }

  DEVICE int find(int column) const {
    int entry = first + u32(column) / arguments.batch.group, place = -1;
    load_if(entry < end, reinterpret_cast<const int*>(places + entry), place);
    return place;
  }

  DEVICE Located locate(int column, int found) const {
    if (found < 0) return {NOWHERE, -1};
    const Batch& batch = arguments.batch;
    int token = u32(found) / arguments.table.width, head = kv_head * batch.group + u32(column) % batch.group;
    return {{token % batch.seq_q, head, token / batch.seq_q}, token * batch.heads + head};
  }

  // By eight lanes. A column that does not exist gets zeros, and so sees nothing.
  DEVICE void start_describing(Column& column, Place query) const {
    bool exists = query.batch >= 0;
    i64 index = exists ? arguments.batch.query_index(query) : 0;
    const ListBounds& bounds = bounds_of(exists ? query.batch * arguments.batch.seq_q + query.row : 0);
    int part = lane_index() % 8;
    if (part == 1) start_small_copy<8>(&column.base_and_shift, arguments.statistics.base_and_shift + index, exists);
    if (part == 2) start_small_copy<8>(&column.visible, &bounds.visible_from, exists);
    if (part == 3) start_small_copy<4>(&column.delta, arguments.statistics.delta + index, exists);
  }

 private:
  const Arguments& arguments;
  const int* pieces;
  const i64* places;
  int count, first, end;
  int2 keys;

  DEVICE const ListBounds& bounds_of(int token) const {
    return arguments.table.bounds[arguments.table.list(token, kv_head)];
  }

  // The place of the chunk's first piece that is greater.
  DEVICE int after(int piece) const {
    int not_greater = 0;
    UNROLL for (int i = 0; i < CHUNK; i += WARP)
      not_greater += i + lane_index() < count && pieces[i + lane_index()] <= piece;
    return __reduce_add_sync(ALL_LANES, not_greater);
  }
};

using Side = Select<BY_KEYS, KeySide, QuerySide>;
