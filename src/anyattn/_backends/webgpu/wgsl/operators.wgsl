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

// A normal number is its significand times 2^(exponent - 150).
fn exponent_of(x: vec4f) -> vec4u { return (bitcast<vec4u>(x) >> vec4u(23)) & vec4u(0xffu); }

fn significand_of(x: vec4f) -> vec4u { return (bitcast<vec4u>(x) & vec4u(0x7fffffu)) | vec4u(0x800000u); }

fn is_normal(x: vec4f) -> Bools { return exponent_of(x) - 1u < vec4u(254); }

// So many units in the last place of x, with its sign.
fn in_units_of(x: vec4f, count: vec4f) -> vec4f {
    return count * 0x1p-23f * bitcast<vec4f>(bitcast<vec4u>(x) & vec4u(0xff800000u));
}

// A driver's quotient may be 2.5 units off, and so miss a whole number. What it leaves over is
// found in integers, which no compiler rounds or reorders.
fn float_div(a: vec4f, b: vec4f) -> vec4f {
    let rough = a / b;
    let shift = exponent_of(a) + 150u - exponent_of(rough) - exponent_of(b);
    let rest = bitcast<vec4i>((significand_of(a) << shift) - significand_of(rough) * significand_of(b));
    let mended = rough + in_units_of(rough, vec4f(rest) / vec4f(significand_of(b)));
    return select(rough, mended, is_normal(a) & is_normal(b) & is_normal(rough));
}

// By long division. A driver's own remainder comes from a rounded quotient.
fn remainder_of(a: vec4f, b: vec4f) -> vec4f {
    let divides = is_normal(a) & is_normal(b) & (abs(a) >= abs(b));
    var left = select(vec4u(), exponent_of(a) - exponent_of(b), divides);
    var rest = significand_of(a);
    loop {
        let digits = min(left, vec4u(8));
        rest = (rest << digits) % significand_of(b);
        left -= digits;
        continuing { break if all(left == vec4u()); }
    }
    let size = abs(in_units_of(b, vec4f(rest)));
    let is_undefined = (exponent_of(a) == vec4u(255)) | is_nan(b) | (b == vec4f());
    return nan_where(select(a, select(size, -size, a < vec4f()), divides), is_undefined);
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
    let finite = minus_infinity_where(log(x), x == vec4f());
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

// The share of a turn by which a magnitude passes its whole turns, in units of 2^-32.
fn phase_of(significand: u32, exponent: u32) -> u32 {
    // The binary digits of 1 / (2 pi), after one word of zeros.
    var digits = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let first = max(exponent, 118u) - 118u;
    let word = first / 32u;
    let pairs = vec2u(digits[word], digits[word + 1u]) << vec2u(first % 32u);
    let window = pairs | ((vec2u(digits[word + 1u], digits[word + 2u]) >> vec2u(1)) >> vec2u(31u - first % 32u));
    let carried = (significand * bytes_of(window.y).wzy) >> vec3u(8, 16, 24);
    return significand * window.x + carried.x + carried.y + carried.z;
}

// WGSL allows its own sine an error of 2^-11, and any error past a half turn.
fn float_sine(x: vec4f, quarter_turns_ahead: u32) -> vec4f {
    var phase = vec4u();
    for (var lane = 0; lane < 4; lane++) {
        phase[lane] = phase_of(significand_of(x)[lane], exponent_of(x)[lane]);
    }
    let is_small = abs(x) < vec4f(0.75);
    phase = select(select(phase, vec4u() - phase, x < vec4f()), vec4u(), is_small);
    let quarters = (phase + 0x20000000u) >> vec4u(30);
    let rest = vec4f(bitcast<vec4i>(phase - (quarters << vec4u(30))));
    let angle = select(rest * (6.283185307179586 * 0x1p-32), x, is_small);
    let square = angle * angle;
    var sine = -1.0 / 6 + square * (1.0 / 120 + square * (-1.0 / 5040 + square * (1.0 / 362880)));
    sine = angle + angle * square * sine;
    var cosine = 1.0 / 24 + square * (-1.0 / 720 + square * (1.0 / 40320));
    cosine = 1.0 + square * (-0.5 + square * cosine);
    let quadrant = quarters + quarter_turns_ahead;
    let size = select(sine, cosine, (quadrant & vec4u(1)) != vec4u());
    return nan_where(select(size, -size, (quadrant & vec4u(2)) != vec4u()), exponent_of(x) == vec4u(255));
}

fn float_pow(base: vec4f, exponent: vec4f) -> vec4f {
    let size = select(exp(exponent * float_log(abs(base))), vec4f(1), abs(base) == vec4f(1));
    let is_whole = floor(exponent) == exponent;
    let is_odd = is_whole & (floor(exponent * 0.5) * 2.0 != exponent);
    let is_negative = base < vec4f();
    let is_complex = is_negative & !is_hidden(bits_of(base)) & !is_whole;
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

// The choice keeps the compiler from adding to a product before it is rounded.
fn unfused(product: vec4f) -> vec4f { return nan_where(product, is_nan(product)); }

// WGSL allows its functions several units of error. The next ones mend that where it would show.
fn high_half(x: vec4f) -> vec4f { return bitcast<vec4f>(bitcast<vec4u>(x) & vec4u(0xfffff000u)); }

// a - x * y, for a product near a. Halves of 12 bits multiply without rounding.
fn residue(a: vec4f, x: vec4f, y: vec4f) -> vec4f {
    let x1 = high_half(x);
    let y1 = high_half(y);
    return unfused(unfused(unfused(a - x1 * y1) - x1 * (y - y1)) - (x - x1) * y1) - (x - x1) * (y - y1);
}

fn exact_sqrt(x: vec4f) -> vec4f {
    let rough = sqrt(x);
    return select(rough, rough + residue(x, rough, rough) / (2.0 * rough), is_normal(x));
}

// In two parts, of which the first is short enough for a whole multiple of it to be exact.
const LOG_OF_2 = vec2f(0.693145751953125, 1.4286068203094173e-6);

// With x = (1 + f) * 2**e, it is e * of_two + log(1 + f) * of_e.
fn exact_log(x: vec4f, of_two: vec2f, of_e: f32) -> vec4f {
    let shifted = bitcast<vec4i>(x) - vec4i(0x3f3504f3);
    let e = vec4f(shifted >> vec4u(23));
    let f = bitcast<vec4f>((shifted & vec4i(0x7fffff)) + vec4i(0x3f3504f3)) - 1.0;
    let ratio = f / (2.0 + f);
    let square = ratio * ratio;
    let tail = square * (2.0 / 3 + square * (2.0 / 5 + square * (2.0 / 7 + square * (2.0 / 9))));
    let small = unfused(e * of_two.y - ratio * (f - tail) * of_e);
    let whole = e * of_two.x;
    let sum = unfused(whole + f * of_e);
    let lost = unfused(whole - sum) + f * of_e;
    return select(float_log(x), sum + unfused(lost + small), is_normal(x) & (x > vec4f()));
}

fn exact_log10(x: vec4f) -> vec4f {
    let rough = exact_log(x, vec2f(0.301025390625, 4.605038981195214e-6), 0.4342944819);
    let whole = round(clamp(rough, vec4f(-37), vec4f(38)));
    let power = float_power(vec4f(10), Ints(abs(whole)));
    return select(rough, whole, x == select(power, float_div(vec4f(1), power), whole < vec4f()));
}

fn exact_exp2(x: vec4f) -> vec4f {
    let power = bitcast<vec4f>((vec4i(x) + vec4i(127)) << vec4u(23));
    return select(exp2(x), power, (floor(x) == x) & (abs(x) < vec4f(127)));
}

fn exact_pow(base: vec4f, exponent: vec4f) -> vec4f {
    let is_count = (floor(exponent) == exponent) & (abs(exponent) <= vec4f(64));
    let product = float_power(base, Ints(select(vec4f(), exponent, is_count)));
    let rough = float_pow(base, exponent);
    let general = select(rough, round(rough), abs(rough - round(rough)) <= abs(rough) * 0x1p-20f);
    return select(select(general, exact_sqrt(base), (exponent == vec4f(0.5)) & (base > vec4f())), product, is_count);
}

fn nearest_bfloat16(x: vec4f) -> vec4f { return bitcast<vec4f>(to_bfloat16(x) << vec4u(16)); }

fn nearest_float16(x: vec4f) -> vec4f {
    let halves = to_float16(x);
    return from_float16(halves.xz | (halves.yw << vec2u(16)));
}

// Integers have 32 bits only if every value fits them, before and after it wraps.
fn int_wrap(x: Ints, bits: u32, has_sign: i32) -> Ints {
    let half = Ints(Int(1) << (bits - 1u));
    let lowest = -half * Int(has_sign);
    return ((x - lowest) & (half + (half - Ints(1)))) + lowest;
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
