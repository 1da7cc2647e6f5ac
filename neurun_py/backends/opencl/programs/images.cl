// Kernels that treat each channel of an NHWC image alone. Neighbouring work-items take neighbouring vectors of them.

typedef struct {
    int items, channels, vectors, spans;  // a row of the output has `spans` stretches of ROWS pixels
    Window window;
    Encoding x, w;
    Epilogue epilogue;
} Depthwise;

KERNEL depthwise(
    const Depthwise p, global const stored *restrict x, global const stored *restrict w, global stored *restrict y,
    EPILOGUE_BUFFERS
) {
    const uint item = get_global_id(0);
    if (item >= p.items) return;
    const Window g = p.window;
    const uint span = item / p.vectors, line = span / p.spans, image = line / g.out_height;
    const int channel = (item - span * p.vectors) * WIDTH, first = (span - line * p.spans) * ROWS;
    const int top = (line - image * g.out_height) * g.stride_y - g.top, left = first * g.stride_x - g.left;
    const bool is_inside = left >= 0 && left + (ROWS - 1) * g.stride_x + (g.columns - 1) * g.dilation_x < g.width;

    numberv totals[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) totals[r] = LOAD(bias + channel);
    ROLLED for (int tap_y = 0; tap_y < g.rows; tap_y++) {
        const uint in_y = top + tap_y * g.dilation_y;
        if (in_y >= g.height) continue;
        global const stored *row = x + (image * g.height + in_y) * g.width * p.channels + channel;
        ROLLED for (int tap_x = 0; tap_x < g.columns; tap_x++) {
            const storedv own = LOAD(w + (tap_y * g.columns + tap_x) * p.channels + channel);
            const numberv weights = DECODED_WEIGHTS(own, p.w, channel);
            const int in_x = left + tap_x * g.dilation_x;
            if (is_inside) {
                global const stored *pixel = row + in_x * p.channels;
                UNROLLED for (int r = 0; r < ROWS; r++, pixel += g.stride_x * p.channels) {
                    totals[r] += LOAD_DECODED(pixel, p.x) * weights;
                }
            } else {
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    const uint at = in_x + r * g.stride_x;
                    if (at < g.width) totals[r] += LOAD_DECODED(row + at * p.channels, p.x) * weights;
                }
            }
        }
    }

    int at = (line * g.out_width + first) * p.channels + channel;
    if (IS_BRIEF(p.epilogue) && first + ROWS <= g.out_width && channel + WIDTH <= p.channels) {
        UNROLLED for (int r = 0; r < ROWS; r++, at += p.channels) {
            finish(totals[r], y, at, channel, WIDTH, true, &p.epilogue, EPILOGUE_ARGUMENTS);
        }
        return;
    }
    numberv done[ROWS], total;
    UNROLLED for (int r = 0; r < ROWS; r++) done[r] = totals[r];
    ROLLED for (int r = 0; r < min(ROWS, g.out_width - first); r++, at += p.channels) {
        PICK(total, done, ROWS, r);
        finish(total, y, at, channel, p.channels - channel, false, &p.epilogue, EPILOGUE_ARGUMENTS);
    }
}

#if QUANTIZED
// Oclgrind gets the overload with scalar bounds wrong.
HELPER intv clamped(intv x, int low, int high) { return clamp(x, (intv)low, (intv)high); }

// The low byte of each of the first `count` lanes.
HELPER void store_bytes(intv value, global uchar *y, int count) {
    int values[WIDTH];
    STORE(value, values);
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) if (lane < count) y[lane] = values[lane];
}
#endif

enum Pooling { LARGEST, MEAN, ROOT_MEAN_SQUARE };

typedef struct {
    int items, channels, vectors, function;
    float low, high;
    Window window;
    Encoding x;
} Pool;

// `counts` holds the taps that a mean counts, for each row of the output and then for each column.
KERNEL pool(const Pool p, global const stored *restrict x, global stored *restrict y, global const int *restrict counts) {
    const uint item = get_global_id(0);
    if (item >= p.items) return;
    const Window g = p.window;
    const uint pixel = item / p.vectors, line = pixel / g.out_width, image = line / g.out_height;
    const int channel = (item - pixel * p.vectors) * WIDTH;
    const int out_x = pixel - line * g.out_width, out_y = line - image * g.out_height;
    const int count = counts[out_y] * counts[g.out_height + out_x];
#if QUANTIZED
    intv total = p.function == LARGEST ? -p.x.zero : 0;
#else
    floatv total = p.function == LARGEST ? -INFINITY : 0.0f;
#endif
    for (int tap_y = 0; tap_y < g.rows; tap_y++) {
        const uint in_y = out_y * g.stride_y - g.top + tap_y * g.dilation_y;
        if (in_y >= g.height) continue;
        for (int tap_x = 0; tap_x < g.columns; tap_x++) {
            const uint in_x = out_x * g.stride_x - g.left + tap_x * g.dilation_x;
            if (in_x >= g.width) continue;
            const numberv value = LOAD_DECODED(x + ((image * g.height + in_y) * g.width + in_x) * p.channels + channel, p.x);
#if QUANTIZED
            total = p.function == LARGEST ? max(total, VECTOR(as_int)(value)) : total + VECTOR(as_int)(value);
#else
            total = p.function == LARGEST ? LARGER(total, value) : total + (p.function == MEAN ? value : value * value);
#endif
        }
    }
    y += pixel * p.channels + channel;
#if QUANTIZED
    const int zero = p.x.zero - p.x.flip;
    if (p.function == LARGEST) {
        total += zero;
    } else {
        total += zero * count;
        total = (total + (total < 0 ? (intv)-(count / 2) : (intv)(count / 2))) / count;
    }
    store_bytes(clamped(total, p.low, p.high), y, p.channels - channel);
#else
    if (p.function != LARGEST) total = quotients_of(total, (float)count);
    if (p.function == ROOT_MEAN_SQUARE) total = roots_of(total);
    store_lanes(clipped(total, p.low, p.high), y, p.channels - channel);
#endif
}

// The window's `rows` and `columns` are the taps of each output.
typedef struct {
    int items, channels, vectors;
    Window window;
    Encoding x;
} Resize;

// For int8, a weight is a whole number of 1024ths.
typedef struct {
    int index;
    float weight;
} Tap;

KERNEL resize(
    const Resize p, global const stored *restrict x, global stored *restrict y, global const Tap *restrict rows,
    global const Tap *restrict columns
) {
    const uint item = get_global_id(0);
    if (item >= p.items) return;
    const Window g = p.window;
    const uint pixel = item / p.vectors, line = pixel / g.out_width, image = line / g.out_height;
    const int channel = (item - pixel * p.vectors) * WIDTH;
    rows += (line - image * g.out_height) * g.rows;
    columns += (pixel - line * g.out_width) * g.columns;
    floatv total = 0.0f;
    uintv exact = 0;
    // For uint8, the order of the terms and of the factors shows in the result.
    for (int tap_x = 0; tap_x < g.columns; tap_x++) {
        for (int tap_y = 0; tap_y < g.rows; tap_y++) {
            const Tap row = rows[tap_y], column = columns[tap_x];
            const int at = ((image * g.height + row.index) * g.width + column.index) * p.channels + channel;
            const numberv value = LOAD_DECODED(x + at, p.x);
#if QUANTIZED
            exact += value * (uint)(int)row.weight * (uint)(int)column.weight;
#endif
            total += VECTOR(convert_float)(value) * row.weight * column.weight;
        }
    }
    y += pixel * p.channels + channel;
#if QUANTIZED
    const intv fixed = VECTOR(as_int)(exact), rounded = (fixed + (1 << 19) + (fixed >> 31)) >> 20;
    const intv result = p.x.flip ? clamped(rounded, -128, 127) : clamped(VECTOR(convert_int)(total + 0.5f), 0, 255);
    store_bytes(result, y, p.channels - channel);
#else
    store_lanes(total, y, p.channels - channel);
#endif
}
