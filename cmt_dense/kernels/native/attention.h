// softmax(q·k / √width + bias)·v and its gradients, for a tile of queries and a block of keys at
// a time, with a running maximum and sum. Scores are kept in base 2.
#pragma once

#include <float.h>
#include <math.h>

#include "bias.h"
#include "product.h"

constexpr Index kKeyBlock = 48;  // its scores and a tile fit in the first-level cache together
constexpr float kLog2e = 1.44269504f;

struct Attention {
  const float* q;      // [batch, queries, heads, width], as are the output and both gradients
  const float *k, *v;  // [batch, heads, keys, width]
  const float* table;  // [heads, queries, rank]
  const Resizer &down, &across;
  Index batch, heads, queries, width;

  Index keys() const { return down.size * across.size; }
  Index rank() const { return down.rank * across.rank; }
  Index tiles() const { return parts(queries, kTile); }
  Index stride() const { return heads * width; }
  float scale() const { return 1 / sqrtf(width); }
};

// One head's tile of one image. A `slice` is image · heads + head.
struct QueryTile {
  QueryTile(const Attention& a, Index slice, Index tile)
      : count(least(kTile, a.queries - tile * kTile)),
        query(slice * a.queries + tile * kTile),
        offset(((slice / a.heads * a.queries + tile * kTile) * a.heads + slice % a.heads) * a.width),
        table(a.table + (slice % a.heads * a.queries + tile * kTile) * a.rank()),
        k(a.k + slice * a.keys() * a.width),
        v(a.v + slice * a.keys() * a.width) {}

  Index count;
  Index query;   // its first one, in an array [batch, heads, queries]
  Index offset;  // of that query in `q`
  const float *table, *k, *v;
};

// Hands out a task's scratch memory.
struct Lines {
  Vec* rest;
  Line* take(Index count) {
    return reinterpret_cast<Line*>(std::exchange(rest, rest + count * kTileVectors));
  }
};

// out[key] = Σ rows[key, d] · tile[d]
INLINE void by_keys(Line* out, const float* rows, Index keys, Index width, Line* tile) {
  multiply_strip<kTileVectors>({rows, width, 1, floats(tile), floats(out), kTile, width, nullptr},
                               keys);
}

// out[d] = kept · out[d] + Σ rows[key, d] · weights[key]
INLINE void over_keys(Line* out, const float* rows, Index keys, Index width, Line* weights,
                      const Vec* kept) {
  multiply_strip<kTileVectors>({rows, 1, width, floats(weights), floats(out), kTile, keys, kept},
                               width);
}

// `totals` [batch, heads, queries] gets log2 of each softmax's denominator.
inline bool attend(const Attention& a, float* out, float* totals) {
  const Index width = a.width, keys = a.keys(), rank = a.rank();
  const Index lines = 2 * width + rank + a.across.rank + kKeyBlock;
  return run_tasks(a.batch * a.heads * a.tiles(), lines * kTileVectors, [&](Index n, Vec* memory) {
    const QueryTile tile(a, n / a.tiles(), n % a.tiles());
    Lines scratch{memory};
    Line *q = scratch.take(width), *sums = scratch.take(width), *scores = scratch.take(kKeyBlock);
    BiasWalk bias{a.down, a.across, scratch.take(rank), scratch.take(a.across.rank)};
    read_tile(q, a.q + tile.offset, tile.count, width, a.stride(), a.scale() * kLog2e);
    read_tile(bias.table, tile.table, tile.count, rank, rank, kLog2e);
    Line highest = line_of(-FLT_MAX), total{};
    for (Index first = 0; first < keys; first += kKeyBlock) {
      const Index count = least(kKeyBlock, keys - first);
      by_keys(scores, tile.k + first * width, count, width, q);
      Line kept = highest;
      for (Index key = 0; key < count; ++key) {
        Line score = scores[key];
        bias.add_next_to(score);
        EACH_VECTOR(v) highest.v[v] = larger(score.v[v], highest.v[v]);
        EACH_VECTOR(v) scores[key].v[v] = score.v[v];
      }
      Line added{};
      for (Index key = 0; key < count; ++key) {
        EACH_VECTOR(v) added.v[v] += scores[key].v[v] = power_of_two(scores[key].v[v] - highest.v[v]);
      }
      EACH_VECTOR(v) kept.v[v] = power_of_two(kept.v[v] - highest.v[v]);
      EACH_VECTOR(v) total.v[v] = total.v[v] * kept.v[v] + added.v[v];
      over_keys(sums, tile.v + first * width, count, width, scores, first ? kept.v : nullptr);
    }
    Line share, logarithm;
    EACH_VECTOR(v) share.v[v] = 1 / total.v[v];
    EACH_VECTOR(v) logarithm.v[v] = highest.v[v] + by_lane(total.v[v], log2f);
    write_tile(sums, out + tile.offset, tile.count, width, a.stride(), share);
    memcpy(totals + tile.query, &logarithm, tile.count * sizeof(float));
  });
}

struct AttentionGradients {
  float* q;
  // [shares, batch, heads, keys, padded_width], zero at first. Each share of a head's queries adds
  // into its own, and the caller sums them.
  float *k, *v;
  float* table;  // [batch, heads, queries, rank]
  Index shares, padded_width;
};

// Copies a tile's rows as they are, padded with zeros to whole vectors.
inline void read_rows(float* to, Index padded_width, const float* rows, Index count, Index width,
                      Index stride, float factor) {
  for (Index row = 0; row < count; ++row) {
    for (Index d = 0; d < width; d += kLanes) {
      store(to + row * padded_width + d, load(rows + row * stride + d, width - d) * factor);
    }
  }
}

inline void tile_backward(const Attention& a, const QueryTile& tile, const float* out,
                          const float* totals, const float* gradient, const AttentionGradients& to,
                          Index part, Lines scratch) {
  const Index width = a.width, keys = a.keys(), rank = a.rank(), padded = to.padded_width;
  const Line ones = line_of(1);
  Line *q = scratch.take(width), *d_out = scratch.take(width), *d_q = scratch.take(width);
  Line *weights = scratch.take(kKeyBlock), *d_scores = scratch.take(kKeyBlock);
  float *q_rows = floats(scratch.take(padded)), *d_out_rows = floats(scratch.take(padded));
  BiasWalk bias{a.down, a.across, scratch.take(rank), scratch.take(a.across.rank)};
  BiasWalk d_bias{a.down, a.across, scratch.take(rank), scratch.take(a.across.rank)};
  read_tile(q, a.q + tile.offset, tile.count, width, a.stride(), a.scale() * kLog2e);
  read_tile(d_out, gradient + tile.offset, tile.count, width, a.stride(), 1);
  read_tile(bias.table, tile.table, tile.count, rank, rank, kLog2e);
  read_rows(q_rows, padded, a.q + tile.offset, tile.count, width, a.stride(), a.scale());
  read_rows(d_out_rows, padded, gradient + tile.offset, tile.count, width, a.stride(), 1);
  zero(d_bias.table, rank);

  // Softmax's gradient subtracts out·d_out from that of each weight.
  Line mean{}, logarithm{};
  read_tile(d_q, out + tile.offset, tile.count, width, a.stride(), 1);
  for (Index d = 0; d < width; ++d) EACH_VECTOR(v) mean.v[v] += d_q[d].v[v] * d_out[d].v[v];
  memcpy(&logarithm, totals + tile.query, tile.count * sizeof(float));

  for (Index first = 0; first < keys; first += kKeyBlock) {
    const Index count = least(kKeyBlock, keys - first), place = (part * keys + first) * padded;
    by_keys(weights, tile.k + first * width, count, width, q);
    by_keys(d_scores, tile.v + first * width, count, width, d_out);
    for (Index key = 0; key < count; ++key) {
      Line score = weights[key];
      bias.add_next_to(score);
      EACH_VECTOR(v) weights[key].v[v] = score.v[v];
    }
    for (Index key = 0; key < count; ++key) {
      EACH_VECTOR(v) {
        Vec weight = weights[key].v[v] = power_of_two(weights[key].v[v] - logarithm.v[v]);
        d_scores[key].v[v] = weight * (d_scores[key].v[v] - mean.v[v]);
      }
    }
    for (Index key = 0; key < count; ++key) d_bias.take_next_gradient(Line(d_scores[key]));
    const Index vectors = parts(width, kLanes);
    add_product({floats(weights), kTile, 1, d_out_rows, to.v + place, padded, tile.count, nullptr},
                count, vectors);
    add_product({floats(d_scores), kTile, 1, q_rows, to.k + place, padded, tile.count, nullptr},
                count, vectors);
    over_keys(d_q, tile.k + first * width, count, width, d_scores, first ? ones.v : nullptr);
  }
  write_tile(d_q, to.q + tile.offset, tile.count, width, a.stride(), line_of(a.scale()));
  write_tile(d_bias.table, to.table + tile.query * rank, tile.count, rank, rank, ones);
}

inline bool attend_backward(const Attention& a, const float* out, const float* totals,
                            const float* gradient, const AttentionGradients& to) {
  const Index slices = a.batch * a.heads;
  const Index lines = 3 * a.width + 2 * (kKeyBlock + to.padded_width + a.rank() + a.across.rank);
  return run_tasks(to.shares * slices, lines * kTileVectors, [&](Index part, Vec* memory) {
    const Index share = part / slices, end = (share + 1) * a.tiles() / to.shares;
    for (Index tile = share * a.tiles() / to.shares; tile < end; ++tile) {
      tile_backward(a, {a, part % slices, tile}, out, totals, gradient, to, part, {memory});
    }
  });
}
