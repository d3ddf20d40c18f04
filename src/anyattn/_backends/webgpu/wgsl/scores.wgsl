// What both attention kernels share. A thread handles four neighbouring keys at a time, from j on.

var<private> thread: i32;
var<private> kv_head: i32;
var<private> key_stop: i32;
var<workgroup> q_tile: array<vec4<QueryElement>, HEAD_QUADS * BLOCK_Q>;
var<workgroup> exchange: array<vec4f, THREADS>;
var<workgroup> last_vote: atomic<i32>;

struct Thread {
    @builtin(local_invocation_index) index: u32,
#if SUBGROUPS
    @builtin(subgroup_size) subgroup_size: u32,
#end
}

struct KeyRange { start: i32, stop: i32 }

// This workgroup's share of the tiles that its rows can see. Loops over it hold barriers, so it
// must be provably uniform: it may depend on no private variable.
fn share_of_keys(workgroup: vec3u) -> KeyRange {
    let first = max(blocks[workgroup.x].key_start / BLOCK_KV * BLOCK_KV, args.key_start);
    let stop = min(blocks[workgroup.x].key_stop, args.key_stop);
    let tiles = (max(stop - first, 0) + BLOCK_KV * args.splits - 1) / (BLOCK_KV * args.splits);
    let start = first + i32(workgroup.z) * tiles * BLOCK_KV;
    return KeyRange(start, min(stop, start + tiles * BLOCK_KV));
}

fn enter(workgroup: vec3u, place: Thread, keys: KeyRange) {
    thread = i32(place.index);
    if thread == 0 {
        atomicStore(&last_vote, 0);
    }
    enter_block(workgroup);
    kv_head = first_head / args.group;
    key_stop = keys.stop;
}

fn stage_queries() {
    const PIECES = HEAD_QUADS / Q_QUADS;
    for (var n = thread; n < BLOCK_Q * PIECES; n += THREADS) {
        let row = row_at(n / PIECES);
        let quad = n % PIECES * Q_QUADS;
        let piece = q_read(q_row(block.q_entry, row.h, block.q_start + row.i), 4 * quad);
#unroll c Q_QUADS
        q_tile[(quad + c) * BLOCK_Q + n / PIECES] = vec4<QueryElement>(piece[c]);
#end
    }
    workgroupBarrier();
}

// All threads call this together, after a barrier. A vote's number is not 0 or that of the last
// vote that was carried.
fn in_any_thread(condition: bool, vote: i32) -> bool {
    if condition {
        atomicStore(&last_vote, vote);
    }
    return workgroupUniformLoad(&last_vote) == vote;
}

// WebGPU does not say which threads share a subgroup, so they ask their neighbours who they are.
fn lanes_can_shuffle(place: Thread) -> bool {
#if SUBGROUPS
    var strays = place.subgroup_size < LANES;
#unroll step LANE_BITS
    strays |= subgroupShuffleXor(place.index, 1u << step) != (place.index ^ (1u << step));
#end
    return !in_any_thread(strays, 1);
#else
    return false;
#end
}

fn combined(x: vec4f, y: vec4f, adds: bool) -> vec4f { return select(max(x, y), x + y, adds); }

// The sum or the maximum over each run of LANES threads. All threads call this together.
fn across_lanes(x: vec4f, adds: bool, shuffles: bool) -> vec4f {
    var result = x;
#if SUBGROUPS
    if shuffles {
#unroll step LANE_BITS
        result = combined(result, subgroupShuffleXor(result, 1u << step), adds);
#end
        return result;
    }
#end
    workgroupBarrier();
    exchange[thread] = x;
    workgroupBarrier();
    let first = thread / LANES * LANES;
    result = exchange[first];
    for (var lane = 1; lane < LANES; lane++) {
        result = combined(result, exchange[first + lane], adds);
    }
    return result;
}

// The first and third index of a key in k and v. Keys past the end repeat the last, with no weight.
fn key_at(j: i32) -> vec2i {
    let key = min(j, key_stop - 1);
#if PAGED
    let page = pages[(block.b - args.first_sequence) * args.pages_per_sequence + key / args.page_size];
    return vec2i(page, key % args.page_size);
#else
    return vec2i(block.k_entry, block.k_start + key);
#end
}

// Finite numbers never add up to the -inf that hides a key.
fn bounded_sum(x: vec4f, y: vec4f) -> vec4f {
    let sum = x + y;
    return select(sum, vec4f(LOWEST), is_hidden(bits_of(sum)));
}

// What the mask and the bias add to the scores, or HIDDEN where anything hides the key.
fn addends_of(row: Row, j: i32) -> vec4u {
    let keys = j + vec4i(0, 1, 2, 3);
    let stop = min(row.i + block.right + 1, key_stop);
    var visible = (keys >= vec4i(row.i + block.left)) & (keys < vec4i(stop));
    var sum = vec4f();
#if HAS_MASK
    let mask = mask_read(mask_row(block.b, row.h, row.i), min(j, (key_stop - 1) & ~3))[0];
#if MASK_IS_BOOLEAN
    visible &= mask != vec4f();
#else
    visible &= !is_hidden(bits_of(mask));
    sum = select(vec4f(), mask, visible);
#end
#end
#if HAS_BIAS
    let bias = bias_read(bias_row(block.b, row.h, row.i), min(j, (key_stop - 1) & ~3))[0];
    visible &= !is_hidden(bits_of(bias));
    sum = bounded_sum(sum, select(vec4f(), bias, visible));
#end
#if HAS_MASK_MOD
    visible &= mask_mod(sum, row, keys, visible);
#end
    return select(HIDDEN, bits_of(sum), visible);
}

fn final_scores(row: Row, j: i32, products: vec4f, addends: vec4u) -> vec4u {
    let keys = j + vec4i(0, 1, 2, 3);
    let visible = !is_hidden(addends);
    var scores = products;
#if HAS_Q_SCALE
    scores *= q_scale_gather(vec4i(q_scale_row(block.q_entry, row.h, block.q_start + row.i)));
#end
#if HAS_K_SCALE
    var scales_at: vec4i;
#unroll c 4
    scales_at[c] = k_scale_row(key_at(j + c).x, kv_head, key_at(j + c).y);
#end
    scores *= k_scale_gather(scales_at);
#end
    scores *= bitcast<f32>(args.scale);
#if HAS_ADJUSTMENT
    scores = adjustment(scores, row, keys, visible);
#end
#if ADDS
    scores = bounded_sum(scores, bitcast<vec4f>(select(vec4u(), addends, visible)));
#end
#if HAS_SCORE_MOD
    scores = score_mod(scores, row, keys, visible);
#end
    return select(HIDDEN, bits_of(scores), visible);
}

// What row r's weights are multiplied by once they have joined its row_sum.
fn value_gains(r: i32, j: i32) -> vec4f {
    var gains = vec4f(1);
#if HAS_V_SCALE
    var scales_at: vec4i;
#unroll c 4
    scales_at[c] = v_scale_row(key_at(j + c).x, kv_head, key_at(j + c).y);
#end
    gains = v_scale_gather(scales_at);
#end
#if DROPS
    // `problem.dropout.score_hash`
    let key = dropout_keys[block_number * BLOCK_Q + r];
    var bits = key.x + vec4u(j + vec4i(0, 1, 2, 3)) * 0x9e3779b9u;
    bits = ((bits ^ (bits >> vec4u(16))) * 0x21f0aaadu) ^ vec4u(key.y);
    bits = (bits ^ (bits >> vec4u(15))) * 0x735a2d97u;
    let kept = bitcast<vec4i>(bits) >= vec4i(args.dropout_threshold);
    gains *= select(vec4f(), vec4f(bitcast<f32>(args.dropout_gain)), kept);
#end
    return gains;
}

// A weight of zero does not keep a NaN out of a product. So a workgroup whose sums are not all
// finite goes over its keys a second time, and then replaces each hidden value by zero.
fn needs_second_pass(finite: vec4<bool>) -> bool { return in_any_thread(!all(finite), -1); }

// In the second pass a weight of -0 marks a hidden key, as a visible key's weight may be zero too.
const NO_WEIGHT = vec4u(0x80000000u);

fn marked(weights: vec4u, scores: vec4u) -> vec4u {
    return select(select(weights, vec4u(), weights == NO_WEIGHT), NO_WEIGHT, is_hidden(scores));
}

// The weighted sum of one quad from each of four values.
fn weighted(values: mat4x4f, weights: vec4u, is_marked: bool) -> vec4f {
    var kept = values;
    if is_marked {
#unroll c 4
        kept[c] = bitcast<vec4f>(select(bits_of(values[c]), vec4u(), weights[c] == NO_WEIGHT.x));
#end
    }
    return kept * bitcast<vec4f>(weights);
}

fn largest(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }

fn sum_of(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
