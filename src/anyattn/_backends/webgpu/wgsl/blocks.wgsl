// A workgroup serves one block of rows (x), one fold of query heads (y) and one split of the keys
// (z). Row n is query n / fold of the fold's head n % fold, so that a block's queries lie close.

// The fields of `work.BLOCK_FIELDS`. Query i sees the keys from i + left to i + right.
struct Block {
    b: i32, q_entry: i32, q_start: i32, k_entry: i32, k_start: i32,
    left: i32, right: i32, offset_low: i32, offset_high: i32,
    first_row: i32, rows: i32, key_start: i32, key_stop: i32, is_padding: i32,
}

struct Row { h: i32, i: i32 }

var<private> block: Block;
var<private> first_head: i32;
var<private> block_number: i32;

fn enter_block(workgroup: vec3u) {
    block = blocks[workgroup.x];
    first_head = args.first_head + i32(workgroup.y) * args.fold;
    block_number = i32(workgroup.x) * args.folds + i32(workgroup.y);
}

// Rows past the block's end repeat its last, so that every read is of real data.
fn row_at(r: i32) -> Row {
    let n = block.first_row + min(r, block.rows - 1);
    return Row(first_head + n % args.fold, n / args.fold);
}

// A row's part is its weighted sum of values, then one quad that holds its row_max and row_sum.
fn part_at(split: i32, r: i32) -> i32 {
    return ((block_number * args.splits + split) * args.block_q + r) * (VALUE_QUADS + 1);
}

// A score as a finite number, for the row's maximum.
fn comparable(scores: vec4u) -> vec4f {
    return bitcast<vec4f>(select(bits_of(vec4f(LOWEST)), scores, is_finite(scores)));
}

// exp(x - row_max) of finite numbers. WGSL leaves exp open far below its range.
fn exp_below(x: vec4f, row_max: vec4f) -> vec4f {
    return select(exp(x - row_max), vec4f(), x < row_max - 104);
}

// Zero for a hidden key, and NaN for any other score that is not finite.
fn weights_of(scores: vec4u, row_max: f32) -> vec4f {
    let special = select(vec4u(0x7fc00000u), vec4u(), is_hidden(scores));
    let weights = exp_below(comparable(scores), vec4f(row_max));
    return bitcast<vec4f>(select(special, bits_of(weights), is_finite(scores)));
}

// What sums taken against an old maximum are multiplied by. They drift unless exp(0) is exactly 1.
fn rescaling(old_max: vec4f, row_max: vec4f) -> vec4f {
    return select(exp_below(old_max, row_max), vec4f(1), old_max == row_max);
}
