// Prefill. A thread holds the scores of 4 rows x 4 keys, and for the same rows OWN_QUADS quads of the
// result; a matrix has one column for each row. The LANES threads of a team share their rows.
// K passes through workgroup memory in chunks of its columns, and V in slabs of its keys.

const TEAMS = BLOCK_Q / 4;
// The extra quad spreads the writes of a key over the memory's banks.
const CHUNK_STRIDE = BLOCK_KV + 1;

alias Sums = array<mat4x4f, OWN_QUADS>;

var<workgroup> kv_tile: array<vec4<KeyElement>, KV_TILE_QUADS>;
var<workgroup> weight_tile: array<vec4u, 4 * THREADS>;

fn stage_keys(tile: i32, chunk: i32) {
    const PIECES = CHUNK_QUADS / K_QUADS;
    for (var n = thread; n < BLOCK_KV * PIECES; n += THREADS) {
        let key = n / PIECES;
        let quad = n % PIECES * K_QUADS;
        if chunk + quad < HEAD_QUADS {
            let at = key_at(tile + key);
            let piece = k_read(k_row(at.x, kv_head, at.y), 4 * (chunk + quad));
#unroll c K_QUADS
            kv_tile[(quad + c) * CHUNK_STRIDE + key % 4 * LANES + key / 4] = vec4<KeyElement>(piece[c]);
#end
        }
    }
}

fn stage_values(first: i32) {
    const PIECES = VALUE_QUADS / V_QUADS;
    for (var n = thread; n < SLAB_KEYS * PIECES; n += THREADS) {
        let at = key_at(first + n / PIECES);
        let piece = v_read(v_row(at.x, kv_head, at.y), 4 * (n % PIECES * V_QUADS));
#unroll c V_QUADS
        kv_tile[n * V_QUADS + c] = vec4<KeyElement>(piece[c]);
#end
    }
}

fn staged(first: i32, step: i32) -> mat4x4f {
    return mat4x4f(
        vec4f(kv_tile[first]), vec4f(kv_tile[first + step]),
        vec4f(kv_tile[first + 2 * step]), vec4f(kv_tile[first + 3 * step]),
    );
}

fn products_with_keys(tile: i32, team: i32, lane: i32) -> mat4x4f {
    var products = mat4x4f();
    for (var chunk = 0; chunk < HEAD_QUADS; chunk += CHUNK_QUADS) {
        workgroupBarrier();
        stage_keys(tile, chunk);
        workgroupBarrier();
        for (var quad = 0; quad < min(CHUNK_QUADS, HEAD_QUADS - chunk); quad++) {
            let keys = staged(quad * CHUNK_STRIDE + lane, LANES);
#unroll r 4
            products[r] += vec4f(q_tile[(chunk + quad) * BLOCK_Q + r * TEAMS + team]) * keys;
#end
        }
    }
    return products;
}

// Each tile is summed from zero, or the error would grow with the number of keys.
fn products_with_values(tile: i32, team: i32, lane: i32, is_marked: bool) -> Sums {
    var products: Sums;
    for (var slab = 0; slab < BLOCK_KV; slab += SLAB_KEYS) {
        workgroupBarrier();
        stage_values(tile + slab);
        workgroupBarrier();
        // Each pass has its own loop, so that the first pays nothing for the second.
#unroll second 2
        if is_marked == bool(second) {
            for (var key = 0; key < SLAB_KEYS; key += 4) {
                var weights: array<vec4u, 4>;
#unroll r 4
                weights[r] = weight_tile[r * THREADS + (slab + key) / 4 * TEAMS + team];
#end
#unroll n OWN_QUADS
                let quad = min(n * LANES + lane, VALUE_QUADS - 1);
                let values = staged(key * VALUE_QUADS + quad, VALUE_QUADS);
#unroll r 4
                products[n][r] += weighted(values, weights[r], bool(second));
#end
#end
            }
        }
#end
    }
    return products;
}

@compute @workgroup_size(THREADS)
fn attend(@builtin(workgroup_id) workgroup: vec3u, place: Thread) {
    let keys = share_of_keys(workgroup);
    if keys.start >= keys.stop && args.resumes != 0 {
        return;
    }
    enter(workgroup, place, keys);
    stage_queries();
    let shuffles = lanes_can_shuffle(place);
    let team = thread / LANES;
    let lane = thread % LANES;
    var rows: array<Row, 4>;
#unroll r 4
    rows[r] = row_at(r * TEAMS + team);
#end
    var row_max: vec4f;
    var row_sum: vec4f;
    var sums: Sums;

    for (var is_second_pass = false; ; is_second_pass = true) {
        row_max = vec4f(LOWEST);
        row_sum = vec4f();
        sums = Sums();
        if args.resumes != 0 {
#unroll r 4
            let part = part_at(i32(workgroup.z), r * TEAMS + team);
            row_max[r] = parts[part + VALUE_QUADS].x;
            row_sum[r] = select(0.0, parts[part + VALUE_QUADS].y, lane == 0);
#unroll n OWN_QUADS
            sums[n][r] = parts[part + min(n * LANES + lane, VALUE_QUADS - 1)];
#end
#end
        }

        for (var tile = keys.start; tile < keys.stop; tile += BLOCK_KV) {
            let j = tile + 4 * lane;
            var scores: array<vec4u, 4>;
            var sees_any = false;
#unroll r 4
            scores[r] = addends_of(rows[r], j);
            sees_any |= !all(is_hidden(scores[r]));
#end
#if HAS_HOLES
            if !in_any_thread(sees_any, tile + 2) {
                continue;
            }
#end
            let products = products_with_keys(tile, team, lane);
            var new_max = row_max;
#unroll r 4
            scores[r] = final_scores(rows[r], j, products[r], scores[r]);
            new_max[r] = max(new_max[r], largest(comparable(scores[r])));
#end
            new_max = across_lanes(new_max, false, shuffles);
            let rescale = rescaling(row_max, new_max);
            row_max = new_max;
#unroll r 4
            let weights = weights_of(scores[r], row_max[r]);
            row_sum[r] = row_sum[r] * rescale[r] + sum_of(weights);
            var gained = bits_of(weights * value_gains(r * TEAMS + team, j));
            if is_second_pass {
                gained = marked(gained, scores[r]);
            }
            weight_tile[r * THREADS + lane * TEAMS + team] = gained;
#end
            let added = products_with_values(tile, team, lane, is_second_pass);
#unroll n OWN_QUADS
#unroll r 4
            sums[n][r] = sums[n][r] * rescale[r] + added[n][r];
#end
#end
        }

        var finite = vec4(true);
#unroll n OWN_QUADS
#unroll r 4
        finite &= is_finite(bits_of(sums[n][r]));
#end
#end
        if is_second_pass || !needs_second_pass(finite) {
            break;
        }
    }

    row_sum = across_lanes(row_sum, true, shuffles);
    storageBarrier();
#unroll r 4
    let part = part_at(i32(workgroup.z), r * TEAMS + team);
    if lane == 0 {
        parts[part + VALUE_QUADS] = vec4f(row_max[r], row_sum[r], 0, 0);
    }
#unroll n OWN_QUADS
    if n * LANES + lane < VALUE_QUADS {
        parts[part + n * LANES + lane] = sums[n][r];
    }
#end
#end
}
