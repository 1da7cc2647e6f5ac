// Kernels on single values, mostly integers and bools. Types are parameters, so that one program serves them all.

enum Type { BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT32 };

// For a float, its bits.
HELPER long fetch(global const uchar *x, int type, int at) {
    switch (type) {
    case INT8: return ((global const char *)x)[at];
    case INT16: return ((global const short *)x)[at];
    case INT32: case FLOAT32: return ((global const int *)x)[at];
    case INT64: return ((global const long *)x)[at];
    }
    return x[at];
}

HELPER void put(global uchar *y, int type, int at, long value) {
    switch (type) {
    case BOOL: y[at] = value != 0; break;
    case INT16: ((global short *)y)[at] = value; break;
    case INT32: case FLOAT32: ((global int *)y)[at] = value; break;
    case INT64: ((global long *)y)[at] = value; break;
    default: y[at] = value;
    }
}

HELPER float real(long bits) { return as_float((int)bits); }

enum Mapping {
    ADD, SUB, MUL, DIV, MOD, FLOOR_DIV, FLOOR_MOD, MAXIMUM, MINIMUM, NEG, ABS, AND, OR, NOT, WHERE, COMPARE,
    CAST, QUANTIZE, DEQUANTIZE, REQUANTIZE, LOOKUP, COMBINE
};

// A comparison holds for those of these outcomes that it lists.
enum Outcome { BELOW, EQUAL, ABOVE, UNORDERED };

typedef struct {
    int items, function, type_a, type_b, type_c, type_y, outcomes;
    Nest nest;
    Combination numbers;  // a conversion uses `zero_a`, `result` and `range`
} Map;

HELPER int outcome(long a, long b, int type) {
    if (type != FLOAT32) return a < b ? BELOW : a == b ? EQUAL : ABOVE;
    return real(a) < real(b) ? BELOW : real(a) == real(b) ? EQUAL : real(a) > real(b) ? ABOVE : UNORDERED;
}

// `check_domain` reports a divisor of zero.
HELPER long divided(int function, long a, long b) {
    if (!b) return 0;
    const long quotient = b == -1 ? (long)(0 - (ulong)a) : a / b, rest = (ulong)a - (ulong)quotient * (ulong)b;
    const bool goes_down = rest && (rest < 0) != (b < 0);
    if (function == DIV || function == FLOOR_DIV) return quotient - (function == FLOOR_DIV && goes_down);
    return function == FLOOR_MOD && goes_down ? rest + b : rest;
}

HELPER long cast(long a, int from, int to) {
    if (from == FLOAT32) return to == FLOAT32 ? a : to == BOOL ? (a & INT_MAX) != 0 : convert_long_sat(real(a));
    return to == FLOAT32 ? as_int(convert_float_rte(a)) : a;
}

HELPER long mapped(const Map *p, long a, long b, long c, global const int *table) {
    const Combination *n = &p->numbers;
    switch (p->function) {
    case ADD: return (ulong)a + (ulong)b;
    case SUB: return (ulong)a - (ulong)b;
    case MUL: return (ulong)a * (ulong)b;
    case MAXIMUM: return max(a, b);
    case MINIMUM: return min(a, b);
    case NEG: return 0 - (ulong)a;
    case ABS: return abs(a);
    case AND: return a && b;
    case OR: return a || b;
    case NOT: return !a;
    case WHERE: return a ? b : c;
    case COMPARE: return p->outcomes >> outcome(a, b, p->type_a) & 1;
    case CAST: return cast(a, p->type_a, p->type_y);
    case QUANTIZE: {
        const float steps = quotient_of(real(a), n->result.scale);
        return in_range(whole(n->result.rounding == FLOAT_EVEN ? rint(steps) : round(steps)), n->range);
    }
    case DEQUANTIZE: return as_int(convert_float_rte(a - n->zero_a) * n->result.scale);
    case REQUANTIZE: return in_range(rescaled(a - n->zero_a, n->result), n->range);
    case LOOKUP: return table[a & 255];
    case COMBINE: return combined(a, b, n);
    }
    return divided(p->function, a, b);
}

KERNEL map(
    const Map p, global const uchar *restrict a, global const uchar *restrict b, global const uchar *restrict c,
    global uchar *restrict y, global const int *restrict table
) {
    const uint item = get_global_id(0);
    if (item >= p.items) return;
    const int3 at = locate(&p.nest, 0, item);
    put(y, p.type_y, item, mapped(&p, fetch(a, p.type_a, at.x), fetch(b, p.type_b, at.y), fetch(c, p.type_c, at.z), table));
}

typedef struct {
    int items, type, zero, overflows, is_root;
    Nest nest;
} Domain;

KERNEL check_domain(const Domain p, global const uchar *restrict a, global const uchar *restrict b, global int *failed) {
    const uint item = get_global_id(0);
    if (item >= p.items) return;
    const int3 at = locate(&p.nest, 0, item);
    const long least = p.type == INT64 ? LONG_MIN : INT_MIN, first = fetch(a, p.type, at.x), second = fetch(b, p.type, at.y);
    if (p.is_root ? first < p.zero : second == p.zero || (p.overflows && second == -1 && first == least)) *failed = 1;
}

// The input is [outer, length, inner], and a work-item takes one piece of a line. Where a line has several, an earlier
// launch leaves a partial result for each, as [outer, partials, inner].
typedef struct {
    int items, length, inner, pieces, piece, partials, type_x, type_y;
    int wanted, last;  // of an extreme: the outcome that beats the best so far, and whether a tie does too
    int function, exclusive, reverse;  // of a fold or a running sum
    int bits, gives_sums;  // of a softmax
    uint zeros;  // the sum of a line's zero points
    Rescale rescale;
    Range range;
} Column;

#define START_OF_PIECE \
    const int item = get_global_id(0); \
    if (item >= p.items) return; \
    const int outer = item / p.inner / p.pieces, piece = item / p.inner % p.pieces, column = item % p.inner; \
    const int start = outer * p.length * p.inner + column, first = piece * p.piece, end = min(first + p.piece, p.length)
#define VALUE(index) fetch(x, p.type_x, start + (index) * p.inner)
#define PARTIAL(results, index) results[(outer * p.partials + (index)) * p.inner + column]

// A NaN beats any number. Given the places of the pieces' extremes, it chooses among those.
KERNEL arg_extreme(const Column p, global const uchar *restrict x, global uchar *restrict y, global const long *restrict places) {
    START_OF_PIECE;
    int found = p.partials ? PARTIAL(places, 0) : first;
    long best = VALUE(found);
    for (int step = first + 1; step < (p.partials ? p.partials : end); step++) {
        const int index = p.partials ? PARTIAL(places, step) : step;
        const long value = VALUE(index);
        int result = outcome(value, best, p.type_x);
        if (result == UNORDERED) result = !isnan(real(best)) ? p.wanted : isnan(real(value)) ? EQUAL : UNORDERED;
        if (result == p.wanted || (result == EQUAL && p.last)) {
            best = value;
            found = index;
        }
    }
    put(y, p.type_y, item, found);
}

KERNEL fold_integers(const Column p, global const uchar *restrict x, global uchar *restrict y) {
    START_OF_PIECE;
    long total = VALUE(first);
    for (int index = first + 1; index < end; index++) {
        const long value = VALUE(index);
        if (p.function == ADD) total = (ulong)total + value;
        else total = p.function == MAXIMUM ? max(total, value) : min(total, value);
    }
    put(y, p.type_y, item, total);
}

KERNEL running_sum(const Column p, global const uchar *restrict x, global uchar *restrict y, global const long *restrict sums) {
    START_OF_PIECE;
    long total = 0;
    for (int other = 0; other < p.partials; other++) {
        if (p.reverse ? other > piece : other < piece) total = (ulong)total + PARTIAL(sums, other);
    }
    for (int step = first; step < end; step++) {
        const int index = p.reverse ? first + end - 1 - step : step;
        const long value = VALUE(index);
        const long next = p.type_x == FLOAT32 ? as_int(real(total) + real(value)) : (long)((ulong)total + value);
        put(y, p.type_y, start + index * p.inner, p.exclusive ? total : next);
        total = next;
    }
}

KERNEL quantized_sum(const Column p, global const uchar *restrict x, global uchar *restrict y) {
    START_OF_PIECE;
    uint total = -p.zeros;
    for (int index = first; index < end; index++) total += VALUE(index);
    put(y, p.type_y, item, in_range(rescaled((int)total, p.rescale), p.range));
}

HELPER long shift_left(long x, int amount) { return clamp(x * (1L << amount), (long)INT_MIN, (long)INT_MAX); }

// Q0 to Q0, by three steps of Newton's method in Q2 from 48/17 - 32/17 * x.
HELPER long one_over_one_plus(long x) {
    const long halved = shift_right(x + INT_MAX, 1);
    long estimate = 1515870810 + high_product(halved, -1010580540);
    for (int step = 0; step < 3; step++) {
        estimate += shift_left(high_product(estimate, (1 << 29) - high_product(halved, estimate)), 2);
    }
    return shift_left(estimate, 1);
}

// `weights` has the Q0 exponential of each distance below the peak. Their sum is in Q12.
// A line in pieces takes three launches: one for the pieces' peaks, one that `gives_sums`, and one for the results.
KERNEL quantized_softmax(
    const Column p, global const uchar *restrict x, global uchar *restrict y, global const int *restrict weights,
    global const long *restrict peaks, global const long *restrict sums
) {
    START_OF_PIECE;
    long peak = VALUE(first), sum = 0;
    if (p.partials) for (int other = 0; other < p.partials; other++) peak = max(peak, PARTIAL(peaks, other));
    else for (int index = first + 1; index < end; index++) peak = max(peak, VALUE(index));
    if (p.partials && !p.gives_sums) for (int other = 0; other < p.partials; other++) sum += PARTIAL(sums, other);
    else for (int index = first; index < end; index++) sum += shift_right(weights[peak - VALUE(index)], 12);
    if (p.gives_sums) {
        put(y, INT64, item, sum);
        return;
    }
    sum = clamp(sum, 1L, (long)INT_MAX);
    const int zeros = clz((int)sum);
    const long inverse = one_over_one_plus((sum << zeros) - (1L << 31));
    for (int index = first; index < end; index++) {
        const long share = shift_right(high_product(inverse, weights[peak - VALUE(index)]), 12 - zeros + 31 - p.bits);
        put(y, p.type_y, start + index * p.inner, in_range(share, p.range));
    }
}

typedef struct {
    int items;
} Count;

// `least` and `most` hold the extremes of the whole input.
KERNEL quantize_dynamically(
    const Count p, global const float *restrict x, global const float *restrict least, global const float *restrict most,
    global uchar *restrict y, global float *restrict scale, global uchar *restrict zero_point
) {
    const uint item = get_global_id(0);
    if (item >= p.items) return;
    const float low = SMALLER(*least, 0.0f), high = LARGER(*most, 0.0f);
    const float step = high != low ? quotient_of(high - low, 255.0f) : 1.0f;
    const Range range = {clamp(whole(rint(quotient_of(-low, step))), 0L, 255L), 0, 255};
    y[item] = in_range(whole(rint(quotient_of(x[item], step))), range);
    if (!item) {
        *scale = step;
        *zero_point = range.zero;
    }
}

typedef struct {
    int items, length, is_symmetric;
} Items;

KERNEL quantize_items(
    const Items p, global const float *restrict x, global const float *restrict least, global const float *restrict most,
    global float *restrict y, global float *restrict scales
) {
    const int item = get_global_id(0), line = item / p.length;
    if (item >= p.items) return;
    const float low = SMALLER(least[line], 0.0f), high = LARGER(most[line], 0.0f), peak = LARGER(high, -low);
    const float step = high == low ? 1.0f : p.is_symmetric ? quotient_of(peak, 127.0f) : quotient_of(high - low, 255.0f);
    const float inverse = high == low ? 1.0f : p.is_symmetric ? quotient_of(127.0f, peak) : quotient_of(1.0f, step);
    const float zero = p.is_symmetric ? 0.0f : round(fmin(fmax(-128.0f - quotient_of(low, step), -128.0f), 127.0f));
    const float scaled = x[item] * inverse;
    y[item] = round(fmin(fmax(scaled, p.is_symmetric ? -127.0f : -128.0f - zero), 127.0f - zero));
    if (item % p.length == 0) scales[line] = step;
}

// The input is [outer, length, inner], and a work-item takes one value.
typedef struct {
    int items, length, inner, before, after;
    float bias, alpha, beta;
} Response;

KERNEL local_response(const Response p, global const float *restrict x, global float *restrict y) {
    const int item = get_global_id(0);
    if (item >= p.items) return;
    const int place = item / p.inner % p.length;
    float sum = 0.0f;
    for (int apart = -min(p.before, place); apart <= min(p.after, p.length - 1 - place); apart++) {
        sum += x[item + apart * p.inner] * x[item + apart * p.inner];
    }
    y[item] = x[item] / pow(p.bias + p.alpha * sum, p.beta);
}
