// Stored bits to float32 and back, four elements at a time.
//
// A compiler may assume that no float is infinite or NaN, as Metal's does. So these are recognised
// by their bits, against an argument that no compiler can see through. The kernels rely only on
// sums and products to carry a NaN, never on a comparison, `max` or `exp`.

const LOWEST = -0x1.fffffep+127f;
// The bits of -inf. Scores travel as bits, in which this marks a hidden key.
const HIDDEN = vec4u(0xff800000u);

fn bits_of(x: vec4f) -> vec4u { return bitcast<vec4u>(x); }

fn infinity_bits() -> vec4u { return vec4u(u32(args.infinity_bits)); }

fn is_hidden(bits: vec4u) -> vec4<bool> { return bits == (infinity_bits() | vec4u(0x80000000u)); }

fn is_finite(bits: vec4u) -> vec4<bool> { return (bits & vec4u(0x7fffffffu)) < infinity_bits(); }

fn is_nan(x: vec4f) -> vec4<bool> { return (bits_of(x) & vec4u(0x7fffffffu)) > infinity_bits(); }

fn minus_infinity_where(x: vec4f, condition: vec4<bool>) -> vec4f {
    return bitcast<vec4f>(select(bits_of(x), HIDDEN, condition));
}

fn nan_where(x: vec4f, condition: vec4<bool>) -> vec4f {
    return bitcast<vec4f>(select(bitcast<vec4u>(x), vec4u(0x7fc00000u), condition));
}

fn bytes_of(word: u32) -> vec4u { return (vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(0xffu); }

fn from_float32(words: vec4u) -> vec4f { return bitcast<vec4f>(words); }

fn from_int32(words: vec4u) -> vec4f { return vec4f(bitcast<vec4i>(words)); }

fn from_float16(words: vec2u) -> vec4f {
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn from_bfloat16(words: vec2u) -> vec4f {
    return bitcast<vec4f>((words.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000u));
}

fn from_bool(word: u32) -> vec4f { return vec4f(bytes_of(word) != vec4u()); }

fn from_int8(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24, 16, 8, 0)) >> vec4u(24));
}

fn from_float8_e5m2(word: u32) -> vec4f {
    let halves = bytes_of(word) << vec4u(8, 24, 8, 24);
    return from_float16(halves.xz | halves.yw);
}

fn from_e4m3(bytes: vec4u, bias: u32) -> vec4f {
    let size = bytes & vec4u(0x7fu);
    let normal = (size << vec4u(20)) + ((127u - bias) << 23u);
    let small = bitcast<vec4u>(vec4f(size) * bitcast<f32>((125u - bias) << 23u));
    return bitcast<vec4f>(select(normal, small, size < vec4u(8)) | ((bytes ^ size) << vec4u(24)));
}

fn from_float8_e4m3fn(word: u32) -> vec4f {
    let bytes = bytes_of(word);
    return nan_where(from_e4m3(bytes, 7u), (bytes & vec4u(0x7fu)) == vec4u(0x7fu));
}

fn from_float8_e4m3fnuz(word: u32) -> vec4f {
    let bytes = bytes_of(word);
    return nan_where(from_e4m3(bytes, 8u), bytes == vec4u(0x80u));
}

// Rounds halves to even.
fn without_low_bits(bits: vec4u, count: vec4u) -> vec4u {
    let half = vec4u(1) << (count - 1u);
    return (bits + half - 1u + ((bits >> count) & vec4u(1))) >> count;
}

fn to_float32(x: vec4f) -> vec4u { return bitcast<vec4u>(x); }

fn to_bfloat16(x: vec4f) -> vec4u {
    return select(without_low_bits(bitcast<vec4u>(x), vec4u(16)), vec4u(0x7fc0u), is_nan(x));
}

// pack2x16float may round either way.
fn to_float16(x: vec4f) -> vec4u {
    let size = bitcast<vec4u>(x) & vec4u(0x7fffffffu);
    let normal = min(without_low_bits(size - 0x38000000u, vec4u(13)), vec4u(0x7c00u));
    let small = vec4u(round(min(bitcast<vec4f>(size), vec4f(1)) * 0x1p24f));
    let sign = (bitcast<vec4u>(x) ^ size) >> vec4u(16);
    return select(select(normal, small, size < vec4u(0x38800000u)) | sign, vec4u(0x7e00u), is_nan(x));
}
