// Convolutions and matrix products. A work-item keeps ROWS x VECTORS vectors of totals in registers.
// With WINDOWED, a row is an output pixel and the depth is walked once for each tap. Nothing is unfolded into memory.
// With SHARES_DEPTH, where there are too few tiles to fill the device, a whole work-group sums one tile.
// With PACKED, each vector of weights is aligned.

#define PANEL (VECTORS * WIDTH)
// So many tiles of rows lie side by side in a work-group, which then shares both its inputs and its weights.
#define BAND (ROWS > 1 && !SHARES_DEPTH ? 8 : 1)
#define SHARERS (SHARES_DEPTH ? GROUP : 1)
#define SUM(a, b) ((a) + (b))
// Some compilers load a vector lane by lane unless its type says that it is aligned.
#define LOAD_WEIGHTS(pointer) (PACKED ? *(global const storedv *)(pointer) : LOAD(pointer))

typedef struct {
    int rows, depth, channels, panels;
    int x_stride, y_stride;  // from one row to the next
    int w_panel, w_step;  // from one panel of channels to the next, and along the depth
    int joins_columns;  // whether the taps of a window's row lie side by side in memory
    // A transposed convolution is computed by phases. The outputs of one lie `spread` apart, in an image of this size.
    int spread_y, spread_x, whole_height, whole_width;
    Window window;
    Encoding x, w;
    Epilogue epilogue;
} Product;

// One matrix of a batch, or one group and phase of a convolution: where it begins.
typedef struct {
    int x, w, y, channel, phase_y, phase_x;
} Part;

KERNEL product(
    const Product p, global const stored *restrict x, global const stored *restrict w, global stored *restrict y,
    global const Part *restrict parts, global const stored *restrict padding, EPILOGUE_BUFFERS
) {
    const int sharer = get_local_id(0) % SHARERS;
    const uint item = get_global_id(0) / SHARERS, band = item / BAND / p.panels;
    const int panel = item / BAND - band * p.panels, first = (band * BAND + item % BAND) * ROWS;
    if (first >= p.rows) return;
    const Part part = parts[get_global_id(1)];
    const int channel = part.channel + panel * PANEL;
    x += part.x;
    w += part.w + panel * p.w_panel + sharer * p.w_step;

    numberv totals[ROWS][VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        const numberv start = sharer ? (numberv)0 : LOAD(bias + channel + v * WIDTH);
        UNROLLED for (int r = 0; r < ROWS; r++) totals[r][v] = start;
    }

    global const stored *rows[ROWS];
#if WINDOWED
    const Window g = p.window;
    int images[ROWS], tops[ROWS], lefts[ROWS];
    int out_x = (uint)first % g.out_width, out_y = (uint)first / g.out_width, image = (uint)out_y / g.out_height;
    out_y -= image * g.out_height;
    bool joins = p.joins_columns;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        images[r] = image * g.height;
        tops[r] = out_y * g.stride_y;
        lefts[r] = out_x * g.stride_x;
        joins &= (lefts[r] >= g.left) & (lefts[r] - g.left + g.columns <= g.width);
        if (first + r + 1 < p.rows && ++out_x == g.out_width) {
            out_x = 0;
            if (++out_y == g.out_height) { out_y = 0; image++; }
        }
    }
    // Away from the sides, a row of the window is one long tap. That matters where the input has few channels.
    const int columns = joins ? 1 : g.columns, depth = joins ? g.columns * p.depth : p.depth;
    ROLLED for (int tap_y = 0; tap_y < g.rows; tap_y++)
    ROLLED for (int tap_x = 0; tap_x < columns; tap_x++) {
        int down = tap_y * g.dilation_y - g.top, across = tap_x * g.dilation_x - g.left;
        bool meets_image = false, is_in_phase = true;
        if (p.spread_y) {
            down = part.phase_y - down;
            across = part.phase_x - across;
            is_in_phase = down % p.spread_y == 0 && across % p.spread_x == 0;
            down /= p.spread_y;
            across /= p.spread_x;
        }
        if (is_in_phase) UNROLLED for (int r = 0; r < ROWS; r++) {
            const uint in_y = tops[r] + down, in_x = lefts[r] + across;
            const bool is_inside = (in_y < g.height) & (in_x < g.width);
            rows[r] = is_inside ? x + ((images[r] + in_y) * g.width + in_x) * p.x_stride : padding;
            meets_image |= is_inside;
        }
        if (!meets_image) {
            w += depth * p.w_step;
            continue;
        }
#else
    UNROLLED for (int r = 0; r < ROWS; r++) rows[r] = x + min(first + r, p.rows - 1) * p.x_stride;
    const int depth = p.depth;
    {
#endif
        ROLLED for (int k = sharer; k < depth; k += SHARERS, w += SHARERS * p.w_step) {
            numberv weights[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                weights[v] = DECODED_WEIGHTS(LOAD_WEIGHTS(w + v * WIDTH), p.w, channel + v * WIDTH);
            }
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const number value = DECODED(rows[r][k], p.x);
                UNROLLED for (int v = 0; v < VECTORS; v++) totals[r][v] += value * weights[v];
            }
        }
    }

#if SHARES_DEPTH
    local numberv shared[GROUP];
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) {
        FOLD_GROUP(totals[r][v], shared, SUM);
    }
    if (sharer) return;
#endif

    const int left = p.channels - panel * PANEL;
    if (IS_BRIEF(p.epilogue) && !p.spread_y && first + ROWS <= p.rows && (left >= PANEL || left % WIDTH == 0)) {
        UNROLLED for (int v = 0; v < VECTORS; v++) if (v * WIDTH < left) UNROLLED for (int r = 0; r < ROWS; r++) {
            const int at = part.y + (first + r) * p.y_stride + panel * PANEL + v * WIDTH;
            finish(totals[r][v], y, at, channel + v * WIDTH, WIDTH, true, &p.epilogue, EPILOGUE_ARGUMENTS);
        }
        return;
    }

    // A copy, so that the whole epilogue is compiled once, while the totals stay in registers.
    numberv done[ROWS * VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) done[v * ROWS + r] = totals[r][v];
    ROLLED for (int r = 0; r < min(ROWS, p.rows - first); r++) {
        uint row = first + r;
#if WINDOWED
        if (p.spread_y) {
            const uint line = row / g.out_width, whole_x = (row - line * g.out_width) * p.spread_x + part.phase_x;
            const uint whole_y = line % g.out_height * p.spread_y + part.phase_y;
            if (whole_y >= p.whole_height || whole_x >= p.whole_width) continue;
            row = (line / g.out_height * p.whole_height + whole_y) * p.whole_width + whole_x;
        }
#endif
        int at = part.y + row * p.y_stride + panel * PANEL;
        ROLLED for (int v = 0; v < VECTORS && v * WIDTH < left; v++, at += WIDTH) {
            const int count = left - v * WIDTH;
            numberv total;
            PICK(total, done, ROWS * VECTORS, v * ROWS + r);
            finish(total, y, at, channel + v * WIDTH, count, false, &p.epilogue, EPILOGUE_ARGUMENTS);
        }
    }
}
