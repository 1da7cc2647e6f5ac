// Floats that broadcast. A work-item takes a vector of the innermost axis, along which a stride is 1 or 0.

// Those from POWER on are compiled only with ALL_FUNCTIONS.
enum Binary { FIRST, ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM, SQUARED_DIFFERENCE, PRELU, POWER, MOD };

typedef struct {
    int items, vectors, function;
    Nest nest;  // `c` is the output
    Epilogue epilogue;
} Elementwise;

HELPER floatv applied(int function, floatv a, floatv b) {
    switch (function) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return quotients_of(a, b);
    case MAXIMUM: return LARGER(a, b);
    case MINIMUM: return SMALLER(a, b);
    case SQUARED_DIFFERENCE: return (a - b) * (a - b);
    case PRELU: return a < 0.0f ? a * b : a;
#if ALL_FUNCTIONS
    case POWER: return pow(a, b);
    case MOD: return fmod(a, b);
#endif
    }
    return a;
}

KERNEL elementwise(
    const Elementwise p, global const float *restrict a, global const float *restrict b, global float *restrict y,
    EPILOGUE_BUFFERS
) {
    const uint item = get_global_id(0);
    if (item >= p.items) return;
    const uint line = p.nest.rank > 1 ? item / p.vectors : 0;
    const int first = (item - line * p.vectors) * WIDTH;
    const int3 at = locate(&p.nest, 1, line);
    const floatv lhs = p.nest.a[0] ? LOAD(a + at.x + first) : (floatv)a[at.x];
    const floatv rhs = p.nest.b[0] ? LOAD(b + at.y + first) : (floatv)b[at.y];
    const floatv result = applied(p.function, lhs, rhs);
    finish(result, y, at.z + first, 0, p.nest.extents[0] - first, false, &p.epilogue, EPILOGUE_ARGUMENTS);
}
