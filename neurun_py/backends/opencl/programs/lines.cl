// Floats along an axis. A work-group shares one line, or one vector of columns, and folds it in local memory.

enum Fold { TOTAL, LARGEST, SMALLEST };
enum Scaling { SOFTMAX, LOG_SOFTMAX, CENTRED_NORM, RMS_NORM, L2_NORM };

constant int LANES[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

#define FOLDED(fold, a, b) ((fold) == TOTAL ? (a) + (b) : (fold) == LARGEST ? LARGER(a, b) : SMALLER(a, b))
#define ALONG(at, length) for (int at = get_local_id(0) * WIDTH; at < length; at += GROUP * WIDTH)
#define ALONG_LINE(at) ALONG(at, p.length)

HELPER float neutral(int fold) { return fold == TOTAL ? 0.0f : fold == LARGEST ? -INFINITY : INFINITY; }

HELPER floatv first_lanes(floatv x, int count, float otherwise) { return LOAD(LANES) < count ? x : (floatv)otherwise; }

#define FOLDED_HERE(a, b) FOLDED(fold, a, b)

HELPER floatv fold_group(int fold, floatv x, local floatv *shared) {
    FOLD_GROUP(x, shared, FOLDED_HERE);
    return x;
}

HELPER float fold_all(int fold, floatv x, local floatv *shared) {
    x = fold_group(fold, x, shared);
#if WIDTH == 16
    const float8 eight = FOLDED(fold, x.lo, x.hi);
    const float4 four = FOLDED(fold, eight.lo, eight.hi);
#elif WIDTH == 8
    const float4 four = FOLDED(fold, x.lo, x.hi);
#else
    const float4 four = x;
#endif
    const float2 two = FOLDED(fold, four.lo, four.hi);
    return FOLDED(fold, two.x, two.y);
}

// The input is [outer, length, inner], and the output [outer, pieces, inner]. A line is cut into pieces of `piece`.
typedef struct {
    int length, inner, vectors, pieces, piece, fold;
    float divisor;
} Reduce;

KERNEL reduce_lines(const Reduce p, global const float *restrict x, global float *restrict y) {
    local floatv shared[GROUP];
    const int outer = get_group_id(0) / p.pieces, first = get_group_id(0) % p.pieces * p.piece;
    const int length = min(p.piece, p.length - first);
    x += outer * p.length + first;
    floatv own = neutral(p.fold);
    ALONG(at, length) {
        const floatv value = first_lanes(LOAD(x + at), length - at, neutral(p.fold));
        own = FOLDED(p.fold, own, value);
    }
    const float result = fold_all(p.fold, own, shared);
    if (!get_local_id(0)) y[get_group_id(0)] = quotient_of(result, p.divisor);
}

KERNEL reduce_columns(const Reduce p, global const float *restrict x, global float *restrict y) {
    local floatv shared[GROUP];
    const int row = get_group_id(0) / p.vectors, column = get_group_id(0) % p.vectors * WIDTH;
    const int first = row % p.pieces * p.piece, length = min(p.piece, p.length - first);
    x += (row / p.pieces * p.length + first) * p.inner + column;
    floatv own = neutral(p.fold);
    // Stretches are folded on their own first, which keeps the rounding of a long sum small.
    for (int start = get_local_id(0); start < length; start += 256 * GROUP) {
        floatv stretch = neutral(p.fold);
        for (int at = start; at < min(length, start + 256 * GROUP); at += GROUP) {
            const floatv value = LOAD(x + at * p.inner);
            stretch = FOLDED(p.fold, stretch, value);
        }
        own = FOLDED(p.fold, own, stretch);
    }
    own = fold_group(p.fold, own, shared);
    if (!get_local_id(0)) store_lanes(quotients_of(own, p.divisor), y + row * p.inner + column, p.inner - column);
}

typedef struct {
    int length, function, is_affine;
    float beta, epsilon;
} Line;

KERNEL softmax(const Line p, global const float *restrict x, global float *restrict y) {
    local floatv shared[GROUP];
    x += get_group_id(0) * p.length;
    y += get_group_id(0) * p.length;
    floatv peaks = -INFINITY, sums = 0.0f;
    ALONG_LINE(at) {
        const floatv value = first_lanes(LOAD(x + at), p.length - at, -INFINITY);
        peaks = value > peaks ? value : peaks;
    }
    const float peak = fold_all(LARGEST, peaks, shared);
    ALONG_LINE(at) sums += first_lanes(exp((LOAD(x + at) - peak) * p.beta), p.length - at, 0.0f);
    const float sum = fold_all(TOTAL, sums, shared), scale = p.function == SOFTMAX ? 1.0f / sum : log(sum);
    ALONG_LINE(at) {
        const floatv shifted = (LOAD(x + at) - peak) * p.beta;
        store_lanes(p.function == SOFTMAX ? exp(shifted) * scale : shifted - scale, y + at, p.length - at);
    }
}

KERNEL normalise(
    const Line p, global const float *restrict x, global float *restrict y, global const float *restrict scale,
    global const float *restrict offset
) {
    local floatv shared[GROUP];
    x += get_group_id(0) * p.length;
    y += get_group_id(0) * p.length;
    // Sums are taken from the first value, so that a large mean costs no digits.
    const float origin = p.function == CENTRED_NORM ? x[0] : 0.0f;
    floatv sums = 0.0f, squares = 0.0f;
    if (p.function == CENTRED_NORM) ALONG_LINE(at) sums += first_lanes(LOAD(x + at) - origin, p.length - at, 0.0f);
    const float mean = fold_all(TOTAL, sums, shared) / p.length;
    ALONG_LINE(at) {
        const floatv centred = first_lanes(LOAD(x + at) - origin - mean, p.length - at, 0.0f);
        squares += centred * centred;
    }
    const float sum = fold_all(TOTAL, squares, shared);
    const float factor = 1.0f / (p.function == L2_NORM ? LARGER(sqrt(sum), p.epsilon) : sqrt(sum / p.length + p.epsilon));
    ALONG_LINE(at) {
        floatv value = (LOAD(x + at) - origin - mean) * factor;
        if (p.is_affine) value = value * LOAD(scale + at) + LOAD(offset + at);
        store_lanes(value, y + at, p.length - at);
    }
}
