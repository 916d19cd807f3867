// Attention over a prefix tree, and in a decode step. Neither needs a mask or a copy of the keys.
// attention.py says what the arguments are.
#include "vectors.h"

// A number for each query of a tile. With fewer queries, the products would wait for their keys.
constexpr long TILE = 16, VECS = TILE / LANES;
struct Lanes {
    Vec vecs[VECS];
    float& operator[](long lane) { return ((float*)vecs)[lane]; }
};
#define EACH_PART UNROLLED for (long v = 0; v < VECS; v++)

template <long COUNT, class Factor>
INLINE void mix_some(Lanes* out, long first, const Lanes* in, long start, long stop, Factor factor) {
    Vec sums[COUNT][VECS];
    UNROLLED for (long i = 0; i < COUNT; i++) EACH_PART sums[i][v] = start ? out[first + i].vecs[v] : Vec{};
    for (long j = start; j < stop; j++) {
        Vec own[VECS];
        EACH_PART own[v] = in_register(in[j].vecs[v]);
        UNROLLED for (long i = 0; i < COUNT; i++) EACH_PART sums[i][v] += factor(first + i, j) * own[v];
    }
    UNROLLED for (long i = 0; i < COUNT; i++) EACH_PART out[first + i].vecs[v] = sums[i][v];
}

// out[i] = the sum over j of factor(i, j) * in[j]. Most products below are one of these.
template <class Factor> APART void mix(Lanes* out, long outs, const Lanes* in, long ins, Factor factor) {
    constexpr long AT_ONCE = 8 / VECS, IN_CACHE = 64;
    for (long start = 0; start < ins; start += IN_CACHE) {
        long first = 0, stop = std::min(start + IN_CACHE, ins);
        for (; first + AT_ONCE <= outs; first += AT_ONCE) mix_some<AT_ONCE>(out, first, in, start, stop, factor);
        for (; first < outs; first++) mix_some<1>(out, first, in, start, stop, factor);
    }
}

struct Tree {
    long *nodes, *parents, *ends;  // `nodes` are the queries' own, in ascending order
    long queries, heads, key_heads, width;
    float scale;
};

// Some queries of one head, one in each lane, with all the keys that any of them sees.
struct Tile {
    const Tree& tree;
    long head = 0, first = 0, count = 0;
    std::vector<long> keys, offsets;  // nodes, and where each is among the keys or the values
    std::vector<Lanes> columns = std::vector<Lanes>(tree.width), weights;

    void move_to(long new_head, long new_first) {
        head = new_head, first = new_first, count = std::min(TILE, tree.queries - first);
        keys.clear(), offsets.clear();
        // In depth-first order, a node's earlier ancestors are also those of the node before it.
        for (long lane = 0, before = -1; lane < count; before = node(lane++))
            for (long key = node(lane); key > before; key = tree.parents[key]) keys.push_back(key);
        long key_head = head / (tree.heads / tree.key_heads);
        for (long key : keys) offsets.push_back((key * tree.key_heads + key_head) * tree.width);
        weights.resize(keys.size());
    }
    long node(long lane) const { return tree.nodes[first + std::min(lane, count - 1)]; }
    long row(long lane) const { return (first + std::min(lane, count - 1)) * tree.heads + head; }

    // For each key, the products of its row of `entries` with the lanes' rows of `rows`.
    void multiply(Lanes* out, const float* rows, const float* entries, float scale) {
        for (long lane = 0; lane < TILE; lane++) {
            const float* own = rows + row(lane) * tree.width;
            for (long d = 0; d < tree.width; d++) columns[d][lane] = scale * own[d];
        }
        const long* at = offsets.data();
        mix(out, keys.size(), columns.data(), tree.width, [=](long k, long d) { return entries[at[k] + d]; });
    }

    void score(const float* query, const float* key) {
        multiply(weights.data(), query, key, tree.scale);
        Bits own[VECS];
        for (long lane = 0; lane < TILE; lane++) own[lane / LANES][lane % LANES] = node(lane);
        for (size_t k = 0; k < keys.size(); k++) {
            uint32_t from = keys[k], to = tree.ends[from];
            if (from <= node(0) && node(TILE) < to) continue;  // all see it, as they do a prompt
            EACH_PART weights[k].vecs[v] = (own[v] >= from) & (own[v] < to) ? weights[k].vecs[v] : -INFINITY;
        }
    }

    // Write each lane's sum of the rows of `entries`, weighted `by` a vector for each key.
    void gather(float* out, const Lanes* by, const float* entries, Lanes factor) {
        const long* at = offsets.data();
        mix(columns.data(), tree.width, by, keys.size(), [=](long d, long k) { return entries[at[k] + d]; });
        for (Lanes& column : columns) EACH_PART column.vecs[v] *= factor.vecs[v];
        for (long lane = 0; lane < count; lane++) {
            float* own = out + row(lane) * tree.width;
            for (long d = 0; d < tree.width; d++) own[d] = columns[d][lane];
        }
    }

    // Add to each key's row of `out`, which is this head's, the lanes' `rows` weighted `by`.
    void scatter(float* out, Lanes* by, const float* rows, float factor) const {
        constexpr long KEYS = 64;  // at once, so that their rows stay in the cache
        for (long start = 0, all = keys.size(); start < all; start += KEYS)
            for (long at = 0, width = tree.width; at < width; at += TILE) {
                Lanes parts[TILE], sums[KEYS];  // here the lanes run along the width
                long some = std::min(KEYS, all - start), vecs = (width - at + LANES - 1) / LANES;
                auto left = [&](long v) { return width - at - v * LANES; };
                for (long lane = 0; lane < count; lane++)
                    EACH_PART parts[lane].vecs[v] = v < vecs ? factor * load(rows + row(lane) * width + at + v * LANES, left(v)) : Vec{};
                mix(sums, some, parts, count, [own = by + start](long k, long lane) { return own[k][lane]; });
                for (long k = 0; k < some; k++)
                    EACH_PART if (v < vecs) {
                        float* place = out + keys[start + k] * width + at + v * LANES;
                        store(place, left(v), load(place, left(v)) + sums[k].vecs[v]);
                    }
            }
    }

    // Turn scores into weights, and return what to multiply those by.
    Lanes softmax() {
        Lanes factor;
        EACH_PART {
            Vec best = Vec{} - INFINITY, total = {};
            for (Lanes& each : weights) best = each.vecs[v] > best ? each.vecs[v] : best;
            for (Lanes& each : weights) total += each.vecs[v] = exp(each.vecs[v] - best);
            factor.vecs[v] = 1 / total;
        }
        return factor;
    }
};

extern "C" void tree_attention_float32(float* out, float* query, float* key, float* value,
                                       long* nodes, long* parents, long* ends, long queries,
                                       long heads, long key_heads, long width, float scale) {
    Tree tree{nodes, parents, ends, queries, heads, key_heads, width, scale};
#pragma omp parallel if (queries > TILE)
    {
        Tile tile{tree};
#pragma omp for collapse(2) schedule(dynamic, 4)
        for (long head = 0; head < heads; head++)
            for (long first = 0; first < queries; first += TILE) {
                tile.move_to(head, first);
                tile.score(query, key);
                Lanes factor = tile.softmax();
                tile.gather(out, tile.weights.data(), value, factor);
            }
    }
}

// `for_key` and `for_value` are [heads, size, width] zeros, so that no two threads add to one place.
extern "C" void tree_attention_back_float32(float* for_query, float* for_key, float* for_value,
                                            float* grad, float* query, float* key, float* value,
                                            long* nodes, long* parents, long* ends, long queries,
                                            long heads, long key_heads, long width, float scale,
                                            long size) {
    Tree tree{nodes, parents, ends, queries, heads, key_heads, width, scale};
#pragma omp parallel for schedule(dynamic) if (queries > TILE)
    for (long head = 0; head < heads; head++) {
        Tile tile{tree};
        std::vector<Lanes> slopes;
        for (long first = 0; first < queries; first += TILE) {
            tile.move_to(head, first);
            size_t keys = tile.keys.size();
            slopes.resize(keys);
            tile.score(query, key);
            Lanes factor = tile.softmax(), scales;
            tile.multiply(slopes.data(), grad, value, 1);
            EACH_PART {
                Vec mean = {};
                for (size_t k = 0; k < keys; k++) mean += (tile.weights[k].vecs[v] *= factor.vecs[v]) * slopes[k].vecs[v];
                for (size_t k = 0; k < keys; k++) slopes[k].vecs[v] = tile.weights[k].vecs[v] * (slopes[k].vecs[v] - mean);
                scales.vecs[v] = Vec{} + scale;
            }
            tile.gather(for_query, slopes.data(), key, scales);
            tile.scatter(for_key + head * size * width, slopes.data(), query, scale);
            tile.scatter(for_value + head * size * width, tile.weights.data(), grad, 1);
        }
    }
}

// A row has few queries for each key, so here the lanes run along the width.
template <class T> INLINE void score_keys(float* out, const T* query, const T* keys, long count, long width) {
    for (long first = 0; first < count; first += 4) {
        Vec sums[4] = {};
        along(width, EACH_VECTOR {
            Vec part = in_register(load(query + at, left));
            UNROLLED for (long i = 0; i < 4; i++) sums[i] += part * load(keys + std::min(first + i, count - 1) * width + at, left);
        });
        UNROLLED for (long i = 0; i < 4; i++) out[std::min(first + i, count - 1)] = sum(sums[i]);
    }
}

template <class T> INLINE Vec weigh_values(const float* weights, const T* values, long count, long width, long left) {
    Vec sums[4] = {};
    long k = 0;
    for (; k + 4 <= count; k += 4)
        UNROLLED for (long i = 0; i < 4; i++) sums[i] += weights[k + i] * load(values + (k + i) * width, left);
    for (; k < count; k++) sums[0] += weights[k] * load(values + k * width, left);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The pools are [slots, key heads, room, width]. `columns` is [3, rows]: each row's prompt slot, the
// length of that prompt, and the length of its reply before this token.
template <class T>
void decode_attention(T* out, T* query, T* key, T* value, T* prompt_keys, T* prompt_values,
                      T* reply_keys, T* reply_values, long* columns, long rows, long heads,
                      long key_heads, long width, long prompt_room, long reply_room, float scale) {
#pragma omp parallel for collapse(2) if (rows > 1)
    for (long key_head = 0; key_head < key_heads; key_head++)
        for (long row = 0; row < rows; row++) {
            long before = columns[rows + row], after = columns[2 * rows + row] + 1, all = before + after;
            long own = row * key_heads + key_head, reply = own * reply_room * width;
            long prompt = (columns[row] * key_heads + key_head) * prompt_room * width;
            std::copy_n(key + own * width, width, reply_keys + reply + (after - 1) * width);
            std::copy_n(value + own * width, width, reply_values + reply + (after - 1) * width);
            std::vector<float> room(all);
            float* weights = room.data();
            for (long head = own * heads / key_heads; head < (own + 1) * heads / key_heads; head++) {
                score_keys(weights, query + head * width, prompt_keys + prompt, before, width);
                score_keys(weights + before, query + head * width, reply_keys + reply, after, width);
                float best = largest(weights, all);
                Vec total = {};
                for (long at = 0; at < all; at += LANES) {
                    Vec weight = exp((load_scores(weights + at, all - at) - best) * scale);
                    store(weights + at, all - at, weight);
                    total += weight;
                }
                along(width, EACH_VECTOR {
                    Vec mixed = weigh_values(weights, prompt_values + prompt + at, before, width, left);
                    mixed += weigh_values(weights + before, reply_values + reply + at, after, width, left);
                    store(out + head * width + at, left, mixed / sum(total));
                });
            }
        }
}
EXPORT(decode_attention,
       (T* out, T* query, T* key, T* value, T* prompt_keys, T* prompt_values, T* reply_keys,
        T* reply_values, long* columns, long rows, long heads, long key_heads, long width,
        long prompt_room, long reply_room, float scale),
       (out, query, key, value, prompt_keys, prompt_values, reply_keys, reply_values, columns, rows,
        heads, key_heads, width, prompt_room, reply_room, scale))
