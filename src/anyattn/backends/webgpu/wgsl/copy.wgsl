// Copies one strided array of four axes into another, an element for each thread.

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3u) {
    let column = i32(thread.x) % args.length3;
    let row = i32(thread.x) / args.length3;
    let index = vec3i(row / args.length2 / args.length1, row / args.length2 % args.length1, row % args.length2);
    if index.x < args.length0 {
        let bits = source_fetch(source_row(index.x, index.y, index.z) + column * args.source_stride3);
        copy_put(copy_row(index.x, index.y, index.z) + column * args.copy_stride3, bits);
    }
}
