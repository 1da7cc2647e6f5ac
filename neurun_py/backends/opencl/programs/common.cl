// Goes before every program. The host defines the tile:
//   WIDTH    lanes of a vector: 4, 8 or 16
//   ROWS     pixels or matrix rows of a work-item
//   VECTORS  vectors of channels of a work-item in a product
//   GROUP    work-items of a work-group: a power of two
// It also defines IS_CPU, and DIVIDES_EXACTLY where the device rounds a quotient of floats correctly.
// The host fills each struct by its fields' names, and reads each enum, from this text. Fields have four bytes.
// A kernel may read a tile's width beyond the end of a buffer if it discards those lanes. Buffers have that slack.

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define VECTOR(type) JOIN(type, WIDTH)
#define LOAD(pointer) VECTOR(vload)(0, pointer)
#define STORE(value, pointer) VECTOR(vstore)(value, 0, pointer)
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define HELPER static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll")
// Where clang cannot unroll a loop, it would say so on standard error.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#endif
#define ROLLED _Pragma("unroll 1")

typedef VECTOR(float) floatv;
typedef VECTOR(int) intv;
typedef VECTOR(uint) uintv;

// A window over NHWC images. At place p, tap k meets pixel p * stride + k * dilation - padding.
typedef struct {
    int height, width, out_height, out_width, rows, columns;
    int stride_y, stride_x, dilation_y, dilation_x, top, left;
} Window;

// A loop nest, innermost axis first, and the strides of up to three operands along it.
#define AXES 8
typedef struct {
    int rank;
    int extents[8], a[8], b[8], c[8];
} Nest;

// The three offsets of an index into the axes from `first` on.
HELPER int3 locate(const Nest *nest, const int first, uint index) {
    int3 offsets = 0;
    UNROLLED for (int axis = first; axis < AXES; axis++) {
        if (axis >= nest->rank) break;
        uint rest = axis + 1 < nest->rank ? index / nest->extents[axis] : 0;
        offsets += (int)(index - rest * nest->extents[axis]) * (int3)(nest->a[axis], nest->b[axis], nest->c[axis]);
        index = rest;
    }
    return offsets;
}

// The first `count` lanes, or all where there are no more than that.
HELPER void store_lanes(floatv value, global float *y, int count) {
    if (count >= WIDTH) {
        STORE(value, y);
        return;
    }
#if WIDTH == 16
    float8 eight = value.lo;
    if (count & 8) { vstore8(eight, 0, y); y += 8; eight = value.hi; }
#elif WIDTH == 8
    float8 eight = value;
#endif
#if WIDTH >= 8
    float4 four = eight.lo;
    if (count & 4) { vstore4(four, 0, y); y += 4; four = eight.hi; }
#else
    float4 four = value;
#endif
    float2 two = four.lo;
    if (count & 2) { vstore2(two, 0, y); y += 2; two = four.hi; }
    if (count & 1) *y = two.x;
}

// Unlike the built-in functions, these keep a NaN.
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define SMALLER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))

HELPER floatv clipped(floatv x, float low, float high) {
    x = x < low ? (floatv)low : x;
    return x > high ? (floatv)high : x;
}

// Correctly rounded, as quantising or a Floor needs it. Where the device's division is not, the mantissas divide as integers.
HELPER float quotient_of(float a, float b) {
    if (DIVIDES_EXACTLY || !isnormal(a) || !isnormal(b)) return a / b;
    const uint x = as_uint(a), y = as_uint(b), divisor = (y & 0x7fffff) | 0x800000;
    const ulong dividend = (ulong)((x & 0x7fffff) | 0x800000) << 27;
    const uint bits = (uint)(dividend / divisor) | (dividend % divisor != 0);
    const float magnitude = ldexp(convert_float_rte(bits), (int)(x >> 23 & 255) - (int)(y >> 23 & 255) - 27);
    return (x ^ y) >> 31 ? -magnitude : magnitude;
}

HELPER floatv quotients_of(floatv a, floatv b) {
#if DIVIDES_EXACTLY
    return a / b;
#else
    float dividends[WIDTH], divisors[WIDTH];
    STORE(a, dividends);
    STORE(b, divisors);
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) dividends[lane] = quotient_of(dividends[lane], divisors[lane]);
    return LOAD(dividends);
#endif
}

// Such a device's root may be 3 ulp off too. One step of Newton's method makes that of a square exact.
HELPER floatv roots_of(floatv x) {
    const floatv root = sqrt(x);
    return DIVIDES_EXACTLY ? root : select(root, root + fma(-root, root, x) / (root + root), isnormal(x));
}

// `array[index]`. An index that is not constant would move a GPU's array from its registers to slow memory.
#define PICK(value, array, count, index) \
    if (IS_CPU) value = array[index]; \
    else UNROLLED for (int each = 0; each < count; each++) if (!each || each == index) value = array[each]

// Every work-item of a group calls it, and gets the fold of all their `x`. `shared` has room for one from each.
#define FOLD_GROUP(x, shared, folded) \
    if (GROUP > 1) { \
        const int me = get_local_id(0); \
        shared[me] = x; \
        for (int apart = GROUP / 2; apart > 0; apart /= 2) { \
            barrier(CLK_LOCAL_MEM_FENCE); \
            if (me < apart) shared[me] = folded(shared[me], shared[me + apart]); \
        } \
        barrier(CLK_LOCAL_MEM_FENCE); \
        x = shared[0]; \
        barrier(CLK_LOCAL_MEM_FENCE); \
    }
