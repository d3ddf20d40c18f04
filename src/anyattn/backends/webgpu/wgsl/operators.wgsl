// The operators of expressions that WGSL lacks, or gives another meaning than NumPy.

alias Ints = vec4<Int>;
alias Bools = vec4<bool>;

fn int_from(low: i32, high: i32) -> Int {
#if WIDE
    return (i64(high) << 32u) | (i64(low) & 0xffffffffli);
#else
    return low;
#end
}

fn int_floordiv(a: Ints, b: Ints) -> Ints {
    let divisor = select(b, Ints(1), (b == Ints()) | (b == Ints(-1)));
    let quotient = a / divisor;
    let floored = quotient - Ints((quotient * divisor != a) & ((a ^ b) < Ints()));
    return select(select(floored, -a, b == Ints(-1)), Ints(), b == Ints());
}

fn int_mod(a: Ints, b: Ints) -> Ints {
    return select(a - int_floordiv(a, b) * b, Ints(), b == Ints());
}

// A GPU divides by a rounded reciprocal, so that its 41 % 41 may be 41.
fn remainder_of(a: vec4f, b: vec4f) -> vec4f {
    let rest = a % b;
    return select(rest, rest - sign(rest) * abs(b), abs(rest) >= abs(b));
}

fn rounds_down(rest: vec4f, b: vec4f) -> Bools {
    return (rest != vec4f()) & ((rest < vec4f()) != (b < vec4f()));
}

fn float_mod(a: vec4f, b: vec4f) -> vec4f {
    let rest = remainder_of(a, b);
    return select(rest, rest + b, rounds_down(rest, b));
}

fn float_floordiv(a: vec4f, b: vec4f) -> vec4f {
    let rest = remainder_of(a, b);
    return select(round((a - rest) / b) - vec4f(rounds_down(rest, b)), a / b, b == vec4f());
}

fn float_minimum(a: vec4f, b: vec4f) -> vec4f { return nan_where(min(a, b), is_nan(a) | is_nan(b)); }

fn float_maximum(a: vec4f, b: vec4f) -> vec4f { return nan_where(max(a, b), is_nan(a) | is_nan(b)); }

fn float_log(x: vec4f) -> vec4f {
    let finite = select(log(x), vec4f(minus_infinity()), x == vec4f());
    return nan_where(finite, is_nan(x) | (x < vec4f()));
}

fn float_expm1(x: vec4f) -> vec4f {
    var series = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040)));
    series = x + x * x * (1.0 / 2 + x * (1.0 / 6 + x * series));
    return select(exp(x) - 1.0, series, abs(x) < vec4f(0.35));
}

// The series keeps the relative accuracy near zero that a wide softcap needs.
fn float_tanh(x: vec4f) -> vec4f {
    let square = x * x;
    let series = -1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835)));
    let far = 1.0 - 2.0 / (exp(2.0 * clamp(x, vec4f(-20), vec4f(20))) + 1.0);
    return nan_where(select(far, x + x * square * series, square < vec4f(0.1)), is_nan(x));
}

fn float_pow(base: vec4f, exponent: vec4f) -> vec4f {
    let size = select(exp(exponent * float_log(abs(base))), vec4f(1), abs(base) == vec4f(1));
    let is_whole = floor(exponent) == exponent;
    let is_odd = is_whole & (floor(exponent * 0.5) * 2.0 != exponent);
    let is_negative = base < vec4f();
    let is_complex = is_negative & !is_hidden(base) & !is_whole;
    let result = nan_where(select(size, -size, is_negative & is_odd), is_complex);
    return select(result, vec4f(1), exponent == vec4f());
}

fn int_power(base: Ints, exponent: Ints) -> Ints {
    var result = Ints(1);
    var square = base;
    for (var left = exponent; any(left > Ints()); left >>= vec4u(1)) {
        result = select(result, result * square, (left & Ints(1)) == Ints(1));
        square *= square;
    }
    return result;
}

fn float_power(base: vec4f, exponent: Ints) -> vec4f {
    var result = vec4f(1);
    var square = base;
    for (var left = abs(exponent); any(left > Ints()); left >>= vec4u(1)) {
        result = select(result, result * square, (left & Ints(1)) == Ints(1));
        square *= square;
    }
    return select(result, 1.0 / result, exponent < Ints());
}

fn truncated(x: vec4f) -> Ints {
    return Ints(select(clamp(x, vec4f(-LARGEST_CAST), vec4f(LARGEST_CAST)), vec4f(), is_nan(x)));
}

#if CHECKS_INDICES
// An index in range. If it was not and that matters, the table's number is left in `faults`.
fn checked(index: Ints, length: i32, matters: Bools, function: i32, slot: u32) -> vec4i {
    let wrapped = select(index, index + Int(length), index < Ints());
    let inside = (wrapped >= Ints()) & (wrapped < Ints(Int(length)));
    if any(matters & !inside) {
        atomicMax(&faults[function], slot + 1u);
    }
    return vec4i(select(Ints(), wrapped, inside));
}
#end
