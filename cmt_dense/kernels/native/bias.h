// The position bias of a tile of queries, made key by key and never stored.
//
// The bias at the key in row r and column c is Σ down[r, i] · across[c, j] · table[i, j]. Both
// matrices resize bicubically, so each of their rows has only a few weights that are not zero.
// The table is mixed over i once for a row of keys, which leaves about four products a score.
#pragma once

#include "tasks.h"
#include "tile.h"

// A matrix [size, rank], and where each of its rows is not zero.
struct Resizer {
  struct Span {
    Index first, end;
  };

  Resizer(const float* weights, Index size, Index rank)
      : weights(weights), size(size), rank(rank), spans(size) {
    for (Index row = 0; spans && row < size; ++row) {
      Index first = 0, end = rank;
      while (first < end && weights[row * rank + first] == 0) ++first;
      while (first < end && weights[row * rank + end - 1] == 0) --end;
      spans[row] = {first, end};
    }
  }

  // sum += Σ weights[row, i] · lines[i · stride]
  INLINE void gather(Line& sum, Index row, const Line* lines, Index stride) const {
    for (Index i = spans[row].first, end = spans[row].end; i < end; ++i) {
      Vec weight = splat(weights[row * rank + i]);
      EACH_VECTOR(v) sum.v[v] += weight * lines[i * stride].v[v];
    }
  }

  // Its gradient: lines[i · stride] += weights[row, i] · value
  INLINE void scatter(const Line& value, Index row, Line* lines, Index stride) const {
    for (Index i = spans[row].first, end = spans[row].end; i < end; ++i) {
      Vec weight = splat(weights[row * rank + i]);
      EACH_VECTOR(v) lines[i * stride].v[v] += weight * value.v[v];
    }
  }

  const float* weights;
  Index size, rank;
  Buffer<Span> spans;
};

// Goes through the keys in order. `mixed` is scratch of `across.rank` lines.
struct BiasWalk {
  const Resizer &down, &across;
  Line *table, *mixed;
  Index row = 0, column = 0;

  INLINE void add_next_to(Line& score) {
    for (Index j = 0; column == 0 && j < across.rank; ++j) {
      Line sum{};
      down.gather(sum, row, table + j, across.rank);
      mixed[j] = sum;
    }
    across.gather(score, column, mixed, 1);
    advance();
  }

  // For a walk whose `table` is the gradient of the table.
  INLINE void take_next_gradient(const Line& gradient) {
    if (column == 0) zero(mixed, across.rank);
    across.scatter(gradient, column, mixed, 1);
    for (Index j = 0; column == across.size - 1 && j < across.rank; ++j) {
      down.scatter(mixed[j], row, table + j, across.rank);
    }
    advance();
  }

  INLINE void advance() {
    if (++column == across.size) column = 0, ++row;
  }
};
