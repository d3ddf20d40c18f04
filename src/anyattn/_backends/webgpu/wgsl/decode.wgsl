// Decode, for up to four rows. K and V go straight from memory to registers: a team of LANES threads
// takes four keys of each tile, with its lanes side by side along the head. Each team keeps a softmax
// of its own, and they are merged at the end.

const TEAMS = BLOCK_KV / 4;
const PART_QUADS = VALUE_QUADS + 1;

alias Sums = array<array<vec4f, OWN_PIECES * V_QUADS>, BLOCK_Q>;

var<workgroup> merged: array<vec4f, BLOCK_Q * PART_QUADS>;

// This lane's share of each product. A matrix has one column for each row.
fn products_with_keys(j: i32, lane: i32) -> mat4x4f {
    var at: vec4i;
#unroll c 4
    at[c] = k_row(key_at(j + c).x, kv_head, key_at(j + c).y);
#end
    var products = mat4x4f();
    for (var quad = lane * K_QUADS; quad < HEAD_QUADS; quad += LANES * K_QUADS) {
        let pieces = array(
            k_read(at.x, 4 * quad), k_read(at.y, 4 * quad),
            k_read(at.z, 4 * quad), k_read(at.w, 4 * quad),
        );
#unroll c K_QUADS
        let keys = mat4x4f(pieces[0][c], pieces[1][c], pieces[2][c], pieces[3][c]);
#unroll r BLOCK_Q
        products[r] += vec4f(q_tile[(quad + c) * BLOCK_Q + r]) * keys;
#end
#end
    }
    return products;
}

// The first quad of a lane's nth piece of the result.
fn own_quad(n: i32, lane: i32) -> i32 { return (n * LANES + lane) * V_QUADS; }

fn add_values(
    sums: ptr<function, Sums>, rescale: vec4f, weights: array<vec4u, BLOCK_Q>, j: i32, lane: i32, is_marked: bool,
) {
    var at: vec4i;
#unroll c 4
    at[c] = v_row(key_at(j + c).x, kv_head, key_at(j + c).y);
#end
#unroll n OWN_PIECES
    let column = 4 * min(own_quad(n, lane), VALUE_QUADS - V_QUADS);
    let pieces = array(
        v_read(at.x, column), v_read(at.y, column), v_read(at.z, column), v_read(at.w, column),
    );
#unroll c V_QUADS
    let values = mat4x4f(pieces[0][c], pieces[1][c], pieces[2][c], pieces[3][c]);
#unroll r BLOCK_Q
    let added = weighted(values, weights[r], is_marked);
    (*sums)[r][n * V_QUADS + c] = (*sums)[r][n * V_QUADS + c] * rescale[r] + added;
#end
#end
#end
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
    let part = part_at(i32(workgroup.z), 0);
    var rows: array<Row, BLOCK_Q>;
#unroll r BLOCK_Q
    rows[r] = row_at(r);
#end
    var row_max: vec4f;
    var row_sum: vec4f;
    var sums: Sums;

    for (var is_second_pass = false; ; is_second_pass = true) {
        row_max = vec4f(LOWEST);
        row_sum = vec4f();
        sums = Sums();

        for (var tile = keys.start; tile < keys.stop; tile += BLOCK_KV) {
            let j = tile + 4 * team;
            var scores: array<vec4u, BLOCK_Q>;
            var sees_any = false;
#unroll r BLOCK_Q
            scores[r] = addends_of(rows[r], j);
            sees_any |= !all(is_hidden(scores[r]));
#end
            var products = mat4x4f();
            if sees_any {
                products = products_with_keys(j, lane);
            }
#unroll r BLOCK_Q
            products[r] = across_lanes(products[r], true, shuffles);
#end
            if sees_any {
                var new_max = row_max;
#unroll r BLOCK_Q
                scores[r] = final_scores(rows[r], j, products[r], scores[r]);
                new_max[r] = max(new_max[r], largest(comparable(scores[r])));
#end
                let rescale = rescaling(row_max, new_max);
                row_max = new_max;
                var gained: array<vec4u, BLOCK_Q>;
#unroll r BLOCK_Q
                let weights = weights_of(scores[r], row_max[r]);
                row_sum[r] = row_sum[r] * rescale[r] + sum_of(weights);
                gained[r] = bits_of(weights * value_gains(r, j));
#end
                // Each pass has its own code, so that the first pays nothing for the second.
                if is_second_pass {
#unroll r BLOCK_Q
                    gained[r] = marked(gained[r], scores[r]);
#end
                    add_values(&sums, rescale, gained, j, lane, true);
                } else {
                    add_values(&sums, rescale, gained, j, lane, false);
                }
            }
        }

        var finite = vec4(true);
#unroll r BLOCK_Q
#unroll n OWN_PIECES
#unroll c V_QUADS
        finite &= is_finite(bits_of(sums[r][n * V_QUADS + c]));
#end
#end
#end
        if is_second_pass || !needs_second_pass(finite) {
            break;
        }
    }

    var earlier_max = vec4f(LOWEST);
    if args.resumes != 0 {
#unroll r BLOCK_Q
        earlier_max[r] = parts[part + r * PART_QUADS + VALUE_QUADS].x;
#end
    }
    // wgpu does not zero workgroup memory.
    for (var n = thread; n < BLOCK_Q * PART_QUADS; n += THREADS) {
        merged[n] = vec4f();
    }
    workgroupBarrier();
    exchange[thread] = row_max;
    workgroupBarrier();
    var new_max = earlier_max;
    for (var other = 0; other < TEAMS; other++) {
        new_max = max(new_max, exchange[other * LANES]);
    }
    let rescale = rescaling(row_max, new_max);
    for (var turn = 0; turn < TEAMS; turn++) {
        if turn == team {
#unroll r BLOCK_Q
            if lane == 0 {
                merged[r * PART_QUADS + VALUE_QUADS].y += row_sum[r] * rescale[r];
            }
#unroll n OWN_PIECES
            if own_quad(n, lane) < VALUE_QUADS {
#unroll c V_QUADS
                merged[r * PART_QUADS + own_quad(n, lane) + c] += sums[r][n * V_QUADS + c] * rescale[r];
#end
            }
#end
#end
        }
        workgroupBarrier();
    }
    storageBarrier();
    let earlier_rescale = rescaling(earlier_max, new_max);
    for (var n = thread; n < BLOCK_Q * PART_QUADS; n += THREADS) {
        var quad = merged[n];
        if args.resumes != 0 {
            quad += parts[part + n] * earlier_rescale[n / PART_QUADS];
        }
        if n % PART_QUADS == VALUE_QUADS {
            quad.x = new_max[n / PART_QUADS];
        }
        parts[part + n] = quad;
    }
}
