// Kernels on floats: what they load, and the epilogue through which they store.

// Those before HARD_SIGMOID are brief. Those from ABS on are compiled only with ALL_FUNCTIONS, so that an epilogue stays small.
enum Unary {
    NONE, CLIP, CHANNEL_PRELU, HARD_SWISH, HARD_SIGMOID, LEAKY_RELU, SIGMOID, SWISH, TANH, GELU, GELU_TANH,
    ABS, NEG, SIGN, SQUARE, ROUND, FLOOR, CEIL, EXP, LOG, SQRT, RSQRT, RECIPROCAL, SIN, COS, ERF, SOFTPLUS, ELU
};

typedef struct {
    int function;
    float a, b, c;
} Activation;

// activation(clip(clip(total) + residual)) * scale + offset
typedef struct {
    float low, high;
    int has_residual;
    float sum_low, sum_high;
    Activation activation;
    int is_affine;
    float scale, offset;
} Epilogue;

// Floats have no encoding.
typedef struct {
    int unused;
} Encoding;

typedef float stored;
typedef float number;
typedef floatv storedv;
typedef floatv numberv;

// Not `restrict`: inlined, that leaves an intrinsic which Oclgrind cannot run.
#define EPILOGUE_BUFFERS global const float *bias, global const float *residual, global const float *slopes
#define EPILOGUE_ARGUMENTS bias, residual, slopes
#define DECODED(value, encoding) (value)
#define LOAD_DECODED(pointer, encoding) LOAD(pointer)
#define DECODED_WEIGHTS(values, encoding, channel) (values)

HELPER floatv sigmoid(floatv x) { return 1.0f / (1.0f + exp(-x)); }

// The normal distribution, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun. Some drivers' erf is not vectorised.
HELPER floatv normal_below(floatv x) {
    floatv z = fabs(x) * M_SQRT1_2_F, t = 1.0f / (1.0f + 0.3275911f * z);
    floatv series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    floatv tail = 0.5f * series * exp(-z * z);
    return x < 0.0f ? tail : 1.0f - tail;
}

HELPER floatv briefly_activated(floatv x, const Activation *f, global const float *slopes) {
    if (f->function == CLIP) return clipped(x, f->a, f->b);
    if (f->function == CHANNEL_PRELU) return x < 0.0f ? x * LOAD(slopes) : x;
    return x * clipped(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f);
}

HELPER floatv activated(floatv x, const Activation *f, global const float *slopes) {
    switch (f->function) {
    case LEAKY_RELU: return x < 0.0f ? x * f->a : x;
    case HARD_SIGMOID: return clipped(f->a * x + f->b, 0.0f, 1.0f);
    case SIGMOID: return sigmoid(x);
    case SWISH: return x * sigmoid(x);
    case TANH: return tanh(x);
    case GELU: return x * normal_below(x);
    case GELU_TANH: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));  // 2 * sqrt(2 / pi)
#if ALL_FUNCTIONS
    case ABS: return fabs(x);
    case NEG: return -x;
    case SIGN: return x != x ? x : sign(x);
    case SQUARE: return x * x;
    case ROUND: return rint(x);
    case FLOOR: return floor(x);
    case CEIL: return ceil(x);
    case EXP: return exp(x);
    case LOG: return log(x);
    case SQRT: return roots_of(x);
    case RSQRT: return quotients_of(1.0f, roots_of(x));
    case RECIPROCAL: return quotients_of(1.0f, x);
    case SIN: return sin(x);
    case COS: return cos(x);
    case ERF: return erf(x);
    case SOFTPLUS: return fmax(x, 0.0f) + log1p(exp(-fabs(x)));
    case ELU: return f->b * (x > 0.0f ? x : f->a * expm1(x / f->c));
#endif
    }
    return briefly_activated(x, f, slopes);
}

// Finishes the totals of `count` channels from `channel` on, whose place in the output is `at`.
// Where `is_brief` is known to hold, the code is short enough to stand once for each vector of a tile.
HELPER void finish(
    floatv total, global float *y, int at, int channel, int count, bool is_brief, const Epilogue *e, EPILOGUE_BUFFERS
) {
    total = clipped(total, e->low, e->high);
    if (e->has_residual) total = clipped(total + LOAD(residual + at), e->sum_low, e->sum_high);
    if (e->activation.function != NONE) {
        if (is_brief) total = briefly_activated(total, &e->activation, slopes + channel);
        else total = activated(total, &e->activation, slopes + channel);
    }
    if (e->is_affine) total = total * e->scale + e->offset;
    store_lanes(total, y + at, count);
}

#define IS_BRIEF(epilogue) ((epilogue).activation.function < HARD_SIGMOID)
