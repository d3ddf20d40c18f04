// What both attention kernels share. A thread handles four neighbouring keys at a time, from j on.

var<private> thread: i32;
var<private> kv_head: i32;
var<private> key_start: i32;
var<private> key_stop: i32;
var<workgroup> q_tile: array<vec4<QueryElement>, HEAD_QUADS * BLOCK_Q>;
var<workgroup> exchange: array<vec4f, THREADS>;
var<workgroup> last_vote: atomic<i32>;

struct Place {
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(local_invocation_index) index: u32,
#if SUBGROUPS
    @builtin(subgroup_size) subgroup_size: u32,
#end
}

// Finds this workgroup's share of the tiles that its rows can see. False if there is nothing to do.
fn enter(place: Place) -> bool {
    thread = i32(place.index);
    if thread == 0 {
        atomicStore(&last_vote, 0);
    }
    enter_block(place.workgroup);
    kv_head = first_head / args.group;
    let start = max(block.key_start / BLOCK_KV * BLOCK_KV, args.key_start);
    let stop = min(block.key_stop, args.key_stop);
    let share = (max(stop - start, 0) + BLOCK_KV * args.splits - 1) / (BLOCK_KV * args.splits);
    key_start = start + i32(place.workgroup.z) * share * BLOCK_KV;
    key_stop = min(stop, key_start + share * BLOCK_KV);
    return key_start < key_stop || args.resumes == 0;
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

// All threads call this together, after a barrier, and each vote has a positive number of its own.
fn in_any_thread(condition: bool, vote: i32) -> bool {
    if condition {
        atomicStore(&last_vote, vote);
    }
    return workgroupUniformLoad(&last_vote) == vote;
}

// WebGPU does not say which threads share a subgroup, so they ask their neighbours who they are.
fn lanes_can_shuffle(place: Place) -> bool {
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
    return select(sum, vec4f(LOWEST), is_hidden(sum));
}

// What the mask and the bias add to the scores, or -inf where anything hides the key.
fn addends_of(row: Row, j: i32) -> vec4f {
    let keys = j + vec4i(0, 1, 2, 3);
    let stop = min(row.i + block.right + 1, key_stop);
    var visible = (keys >= vec4i(row.i + block.left)) & (keys < vec4i(stop));
    var sum = vec4f();
#if HAS_MASK
    let mask = mask_read(mask_row(block.b, row.h, row.i), min(j, (key_stop - 1) & ~3))[0];
#if MASK_IS_BOOLEAN
    visible &= mask != vec4f();
#else
    visible &= !is_hidden(mask);
    sum = mask;
#end
#end
#if HAS_BIAS
    let bias = bias_read(bias_row(block.b, row.h, row.i), min(j, (key_stop - 1) & ~3))[0];
    visible &= !is_hidden(bias);
    sum = bounded_sum(sum, bias);
#end
#if HAS_MASK_MOD
    visible &= mask_mod(sum, row, keys, visible);
#end
    return select(vec4f(minus_infinity()), sum, visible);
}

fn final_scores(row: Row, j: i32, products: vec4f, addends: vec4f) -> vec4f {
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
    scores = bounded_sum(scores, addends);
#end
#if HAS_SCORE_MOD
    scores = score_mod(scores, row, keys, visible);
#end
    return select(addends, scores, visible);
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

fn largest(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }

fn sum_of(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
