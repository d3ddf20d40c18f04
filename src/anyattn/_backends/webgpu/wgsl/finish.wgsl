// Merges each row's splits and its sink, and writes the result and the log-sum-exp.

const OUT_PIECES = VALUE_QUADS / OUT_QUADS;

@compute @workgroup_size(FINISH_THREADS)
fn finish(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    enter_block(workgroup);
    let n = i32(workgroup.z * FINISH_THREADS + thread);
    let r = n / OUT_PIECES;
    let quad = n % OUT_PIECES * OUT_QUADS;
    if r >= block.rows {
        return;
    }
    let row = row_at(r);
    var sink = HIDDEN;
#if HAS_SINKS
    if block.is_padding == 0 {
        sink = bits_of(sinks_gather(vec4i(sinks_row(block.b, row.h, 0))));
    }
#end
    var row_max = comparable(sink).x;
    for (var split = 0; split < args.splits; split++) {
        row_max = max(row_max, parts[part_at(split, r) + VALUE_QUADS].x);
    }
    var row_sum = weights_of(sink, row_max).x;
    var sums: array<vec4f, OUT_QUADS>;
    for (var split = 0; split < args.splits; split++) {
        let part = part_at(split, r);
        let stats = parts[part + VALUE_QUADS];
        let rescale = rescaling(stats.xxxx, vec4f(row_max)).x;
        row_sum += stats.y * rescale;
#unroll c OUT_QUADS
        sums[c] += parts[part + quad + c] * rescale;
#end
    }
    let is_empty = bitcast<u32>(row_sum) == 0u;
    let is_spoiled = is_nan(vec4f(row_sum));
    let divisor = select(row_sum, 1.0, is_empty);
#unroll c OUT_QUADS
    sums[c] = nan_where(sums[c] / divisor, is_spoiled);
#end
    out_write(out_row(block.q_entry, row.h, block.q_start + row.i), 4 * quad, sums);
#if HAS_LSE
    if quad == 0 {
        let value = minus_infinity_where(vec4f(row_max + log(divisor)), vec4(is_empty));
        let at = lse_row(block.q_entry, row.h, block.q_start + row.i);
        lse_write(at, 0, array(nan_where(value, is_spoiled)));
    }
#end
}
