// Kernels on 8 bits: what they load, and the epilogue through which they store. One program serves int8 and uint8.

// A byte's value is `(byte ^ flip) - flip`, where `flip` is 128 for int8 and 0 for uint8. `zero` includes `flip`.
typedef struct {
    int flip, zero;
} Encoding;

// table(in_range(rescaled(total)) + residual), or with `keeps_totals` just the total, in 32 bits
typedef struct {
    Range range;
    int keeps_totals, has_residual, residual_flip, has_table;
    Combination sum;
} Epilogue;

typedef uchar stored;
typedef VECTOR(uchar) storedv;
typedef uint number;  // totals wrap in 32 bits
typedef uintv numberv;

#define EPILOGUE_BUFFERS global const uint *bias, global const uchar *residual, \
    global const uchar *table, global const Rescale *rescales, global const uint *weight_zeros
#define EPILOGUE_ARGUMENTS bias, residual, table, rescales, weight_zeros
#define DECODED(value, encoding) (uint)(((value) ^ (encoding).flip) - (encoding).zero)
#define FLIPPED(values, encoding) (VECTOR(convert_uint)(values) ^ (uint)(encoding).flip)
#define LOAD_DECODED(pointer, encoding) (FLIPPED(LOAD(pointer), encoding) - (uint)(encoding).zero)
#define DECODED_WEIGHTS(values, encoding, channel) (FLIPPED(values, encoding) - LOAD(weight_zeros + (channel)))

// Finishes the totals of `count` channels from `channel` on, whose place in the output is `at`.
HELPER void finish(
    uintv total, global uchar *y, int at, int channel, int count, bool is_brief, const Epilogue *e, EPILOGUE_BUFFERS
) {
    if (e->keeps_totals) {
        store_lanes(VECTOR(as_float)(total), (global float *)y + at, count);
        return;
    }
    uint totals[WIDTH];
    STORE(total, totals);
    ROLLED for (int lane = 0; lane < min(count, WIDTH); lane++) {
        uint own;
        PICK(own, totals, WIDTH, lane);
        int value = in_range(rescaled((int)own, rescales[channel + lane]), e->range);
        if (e->has_residual) {
            value = combined(value, (residual[at + lane] ^ e->residual_flip) - e->residual_flip, &e->sum);
        }
        y[at + lane] = e->has_table ? table[value & 255] : (uchar)value;
    }
}

#define IS_BRIEF(epilogue) false
