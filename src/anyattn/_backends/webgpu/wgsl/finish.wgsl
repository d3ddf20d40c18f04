// Merges each row's splits and its sink, and writes the result and the log-sum-exp.

const PIECES = VALUE_QUADS / OUT_QUADS;

fn is_zero(x: f32) -> bool { return bitcast<u32>(x) == 0u; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    enter_block(workgroup);
    let n = i32(workgroup.z * THREADS + thread);
    let r = n / PIECES;
    let quad = n % PIECES * OUT_QUADS;
    if r >= block.rows {
        return;
    }
    let row = row_at(r);
    var sink = minus_infinity();
#if HAS_SINKS
    if block.is_padding == 0 {
        sink = sinks_gather(vec4i(sinks_row(block.b, row.h, 0))).x;
    }
#end
    var row_max = max(sink, LOWEST);
    for (var split = 0; split < args.splits; split++) {
        row_max = max(row_max, parts[part_at(split, r) + VALUE_QUADS].x);
    }
    var row_sum = rescaling(vec4f(sink), vec4f(row_max)).x;
    var sums: array<vec4f, OUT_QUADS>;
    for (var split = 0; split < args.splits; split++) {
        let part = part_at(split, r);
        let stats = parts[part + VALUE_QUADS];
        // A split in which the row saw nothing may hold NaN times zero.
        if !is_zero(stats.y) {
            let rescale = rescaling(stats.xxxx, vec4f(row_max)).x;
            row_sum += stats.y * rescale;
#unroll c OUT_QUADS
            sums[c] += parts[part + quad + c] * rescale;
#end
        }
    }
#unroll c OUT_QUADS
    sums[c] /= select(row_sum, 1.0, is_zero(row_sum));
#end
    out_write(out_row(block.q_entry, row.h, block.q_start + row.i), 4 * quad, sums);
#if HAS_LSE
    if quad == 0 {
        let value = select(row_max + log(row_sum), minus_infinity(), is_zero(row_sum));
        let at = lse_row(block.q_entry, row.h, block.q_start + row.i);
        lse_write(at, 0, array(nan_where(vec4f(value), is_nan(vec4f(row_sum)))));
    }
#end
}
