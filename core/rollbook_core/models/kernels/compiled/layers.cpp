// What a decoder layer does between its large matrix products, each in one pass over memory.
// layers.py says what the arguments are. All tensors are contiguous.
#include "vectors.h"

template <class T> INLINE float inverse_rms(const T* row, long width, float epsilon) {
    Vec squares = {};
    for (long at = 0; at < width; at += LANES) {
        Vec x = load(row + at, width - at);
        squares += x * x;
    }
    return 1 / std::sqrt(sum(squares) / width + epsilon);
}

template <class T> void rms_norm(T* out, T* x, T* weight, long rows, long width, float epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (long row = 0; row < rows * width; row += width) {
        float scale = inverse_rms(x + row, width, epsilon);
        for (long at = 0, left = width; left > 0; at += LANES, left -= LANES)
            store(out + row + at, left, load(x + row + at, left) * scale * load(weight + at, left));
    }
}
EXPORT(rms_norm, (T* out, T* x, T* weight, long rows, long width, float epsilon),
       (out, x, weight, rows, width, epsilon))

template <class T>
void rms_norm_back(T* out, T* grad, T* x, T* weight, long rows, long width, float epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (long row = 0; row < rows * width; row += width) {
        Vec products = {};
        for (long at = 0, left = width; left > 0; at += LANES, left -= LANES)
            products += load(grad + row + at, left) * load(weight + at, left) * load(x + row + at, left);
        float scale = inverse_rms(x + row, width, epsilon);
        float along = sum(products) / width * scale * scale;
        for (long at = 0, left = width; left > 0; at += LANES, left -= LANES) {
            Vec weighted = load(grad + row + at, left) * load(weight + at, left);
            store(out + row + at, left, (weighted - load(x + row + at, left) * along) * scale);
        }
    }
}
EXPORT(rms_norm_back, (T* out, T* grad, T* x, T* weight, long rows, long width, float epsilon),
       (out, grad, x, weight, rows, width, epsilon))

template <class T> void swiglu(T* out, T* gate, T* up, long count) {
#pragma omp parallel for if (count > WORTH_THREADS)
    for (long at = 0; at < count; at += LANES) {
        Vec g = load(gate + at, count - at);
        store(out + at, count - at, g / (1 + exp(-g)) * load(up + at, count - at));
    }
}
EXPORT(swiglu, (T* out, T* gate, T* up, long count), (out, gate, up, count))

template <class T> void swiglu_back(T* for_gate, T* for_up, T* grad, T* gate, T* up, long count) {
#pragma omp parallel for if (count > WORTH_THREADS)
    for (long at = 0; at < count; at += LANES) {
        long left = count - at;
        Vec g = load(gate + at, left), sigmoid = 1 / (1 + exp(-g));
        Vec scaled = load(grad + at, left) * sigmoid;
        store(for_up + at, left, scaled * g);
        store(for_gate + at, left, scaled * load(up + at, left) * (1 + g * (1 - sigmoid)));
    }
}
EXPORT(swiglu_back, (T* for_gate, T* for_up, T* grad, T* gate, T* up, long count),
       (for_gate, for_up, grad, gate, up, count))

template <class T>
void rotate(T* out, T* x, T* cos, T* sin, long rows, long heads, long width, long back) {
    long half = width / 2;
#pragma omp parallel for if (rows * heads * width > WORTH_THREADS)
    for (long row = 0; row < rows; row++)
        for (long at = 0, left = half; left > 0; at += LANES, left -= LANES) {
            T *c = cos + row * width + at, *s = sin + row * width + at;
            Vec cos_low = load(c, left), cos_high = load(c + half, left);
            Vec to_low = -load(s, left), to_high = load(s + half, left);
            if (back) std::swap(to_low, to_high);
            for (long head = 0; head < heads; head++) {
                long start = (row * heads + head) * width + at;
                Vec low = load(x + start, left), high = load(x + start + half, left);
                // Rounded as torch's operators would, so that the two ways agree in bfloat16.
                store(out + start, left, rounded<T>(low * cos_low) + rounded<T>(high * to_low));
                store(out + start + half, left, rounded<T>(high * cos_high) + rounded<T>(low * to_high));
            }
        }
}
EXPORT(rotate, (T* out, T* x, T* cos, T* sin, long rows, long heads, long width, long back),
       (out, x, cos, sin, rows, heads, width, back))

// `down` is [rank, inputs] and `up` is [rank, outputs]. A short last tile repeats its last row.
template <class T>
void add_adapter(T* out, T* x, float* down, float* up, long rows, long inputs, long outputs,
                 long rank, float scale) {
    constexpr long ROWS = LANES / 4, RANKS = 4;  // so that the sums stay in registers
#pragma omp parallel for if (rows * rank * (inputs + outputs) > 8 * WORTH_THREADS)
    for (long first = 0; first < rows; first += ROWS) {
        long count = std::min(ROWS, rows - first);
        std::vector<float> narrow((rank + RANKS) * ROWS);
        for (long r = 0; r < rank; r += RANKS) {
            Vec sums[RANKS][ROWS] = {};
            along(inputs, EACH_VECTOR {
                UNROLLED for (long i = 0; i < ROWS; i++) {
                    Vec row = load(x + (first + std::min(i, count - 1)) * inputs + at, left);
                    UNROLLED for (long j = 0; j < RANKS; j++)
                        sums[j][i] += row * load(down + std::min(r + j, rank - 1) * inputs + at, left);
                }
            });
            UNROLLED for (long j = 0; j < RANKS; j++)
                UNROLLED for (long i = 0; i < ROWS; i++) narrow[(r + j) * ROWS + i] = scale * sum(sums[j][i]);
        }
        along(outputs, EACH_VECTOR {
            Vec sums[ROWS] = {};
            for (long r = 0; r < rank; r++) {
                Vec weights = load(up + r * outputs + at, left);
                UNROLLED for (long i = 0; i < ROWS; i++) sums[i] += narrow[r * ROWS + i] * weights;
            }
            UNROLLED for (long i = 0; i < ROWS; i++) {
                T* place = out + (first + i) * outputs + at;
                if (i < count) store(place, left, load(place, left) + sums[i]);
            }
        });
    }
}
EXPORT(add_adapter, (T* out, T* x, float* down, float* up, long rows, long inputs, long outputs,
                     long rank, float scale),
       (out, x, down, up, rows, inputs, outputs, rank, scale))

// For each row: its largest logit, the log of its softmax's denominator after that, and its entropy.
extern "C" void softmax_sums_float32(float* out, float* logits, long rows, long width) {
    constexpr long BLOCK = 64 * LANES;  // a vocabulary is too long to add up in float32 at once
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (long row = 0; row < rows; row++) {
        float *own = logits + row * width, best = largest(own, width);
        double total = 0, weighted = 0;
        for (long start = 0; start < width; start += BLOCK) {
            Vec weights = {}, products = {};
            for (long at = start; at < std::min(start + BLOCK, width); at += LANES) {
                Vec shifted = load_scores(own + at, width - at) - best, weight = exp(shifted);
                weights += weight;
                products += weight == 0 ? 0 : weight * shifted;
            }
            total += sum(weights), weighted += sum(products);
        }
        out[row] = best, out[rows + row] = std::log(total);
        out[2 * rows + row] = std::log(total) - weighted / total;
    }
}

extern "C" void scaled_exp_float32(float* out, float* logits, float* shifts, float* factors,
                                   long rows, long width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (long row = 0; row < rows; row++)
        for (long at = row * width, left = width; left > 0; at += LANES, left -= LANES)
            store(out + at, left, exp(load(logits + at, left) - shifts[row]) * factors[row]);
}
